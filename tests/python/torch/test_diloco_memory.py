"""The memory that LocalSGD adds to a plain loop. benchmarks/diloco_memory.py measures more."""

import resource

import pytest
import torch
from torch import nn

from cluster import on_replicas
from lightship.torch import LocalSGD

ELEMENTS = 12 << 20  # A tensor of this size gets pages of its own, which go back when it is freed.


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@pytest.mark.parametrize("kind", ["plain", "channels_last", "frozen", "frozen, left out"])
@on_replicas(1)
def test_a_model_of_one_large_tensor(kind):
    large = torch.ones(ELEMENTS // 1024, 64, 4, 4)
    if kind == "channels_last":
        large = large.contiguous(memory_format=torch.channels_last)
    model = nn.ParameterList([nn.Parameter(large, "frozen" not in kind), torch.ones(1)])
    optimizer = torch.optim.SGD(model[1:] if "left out" in kind else model, lr=0.1)

    def inner_step():
        optimizer.zero_grad()
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        optimizer.step()

    inner_step()
    plain = peak_bytes()
    with LocalSGD(model, optimizer, sync_every=2) as local:
        for step in local.steps():
            inner_step()
            if step == 4:
                break
        local.finish()
    assert (peak_bytes() - plain) / large.nbytes < (0.5 if "left out" in kind else 2.5)
