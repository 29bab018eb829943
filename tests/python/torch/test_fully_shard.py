"""What Lightship needs of fully_shard's inner state, which differs between PyTorch's releases."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from cluster import on_replicas
from lightship import UsageError
from lightship.torch import Replica
from lightship.torch._releases import RELEASE
from training import join_ranks, losses, rows, sgd, shard, small_model, whole

pytestmark = pytest.mark.core


class Trap(nn.Module):
    """Throws in the next forward or backward pass, if `armed` names one."""

    armed = None

    def forward(self, inputs):
        armed, self.armed = self.armed, None
        if armed == "forward":
            throw()
        outputs = inputs.tanh()
        if armed == "backward":
            outputs.register_hook(throw)
        return outputs


def throw(*_):
    raise ArithmeticError


def blocks_with_traps():
    """Three blocks and a head. Each has weights on both sides of a trap."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(3, 3), Trap(), nn.Linear(3, 3)) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Linear(3, 3), Trap(), nn.Linear(3, 1))


def assert_close_gradients(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


@pytest.mark.parametrize("habit", ["plain", "no sync", "no sync, wider sums", "grouped"])
@on_replicas(1, ranks=2)
def test_a_pass_that_throws_anywhere_leaves_nothing_behind(habit):
    model, reference = blocks_with_traps(), blocks_with_traps()
    options = {"mesh": join_ranks()}
    if "wider" in habit:
        options["mp_policy"] = MixedPrecisionPolicy(torch.float32, reduce_dtype=torch.float64)
    for unit in [[model[0], model[1]], model[2]] if habit == "grouped" else model[:3]:
        fully_shard(unit, **options)
    fully_shard(model, **options)
    traps = [module for module in model.modules() if isinstance(module, Trap)]

    def compute(trap=None, armed=None, position=None):
        for index, _ in enumerate(replica.batches()):
            model.set_requires_gradient_sync(index == 1 or "no sync" not in habit)
            if index == position:
                trap.armed = armed
            losses(model, rows(replica.step, index, replica.rank).float()).mean().backward()

    with Replica(model, sgd(model), batches_per_replica=2) as replica:
        for fault in itertools.product(traps, ["forward", "backward"], range(2)):
            with pytest.raises(ArithmeticError):
                for _ in replica.steps():
                    compute(*fault)
            assert replica.start_step()
            compute()
            for key in itertools.product([replica.step], range(2), range(2)):
                (losses(reference, rows(*key).float()).mean() / 4).backward()
            assert replica.commit()
            assert_close_gradients(model, reference)
            model.zero_grad()
            reference.zero_grad()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@on_replicas(1, ranks=2)
def test_the_gradient_is_the_mean_over_batches_or_over_weights(dtype):
    dtype = getattr(torch, dtype)
    model, reference = shard(small_model().to(dtype)), small_model().to(dtype)
    inputs = rows(0).to(dtype)
    losses(reference, inputs).mean().backward()
    with Replica(model, sgd(model)) as replica:
        for step in replica.steps(2):
            model.zero_grad()
            if step == 0:
                losses(model, inputs.chunk(2)[replica.rank]).mean().backward()
            else:
                mine = inputs.tensor_split([1])[replica.rank]
                losses(model, mine).sum().backward()
                replica.add_weight(len(mine))
            assert replica.commit()
            assert_close_gradients(model, reference)


@pytest.mark.skipif(RELEASE >= (2, 8), reason="later releases keep the factor")
@on_replicas(1, ranks=2)
def test_a_weight_is_refused_where_the_divide_factor_is_unknown():
    model = shard(small_model())
    model.set_reduce_scatter_divide_factor(1.0)
    with Replica(model, sgd(model)) as replica:
        assert replica.start_step()
        with pytest.raises(UsageError, match=r"set_reduce_scatter_divide_factor.*2\.8"):
            replica.add_weight(1)
