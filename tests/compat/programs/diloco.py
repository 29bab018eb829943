"""Usage: diloco.py WINDOWS CHECKPOINT_FOLDER

Trains a PyTorch model with DiLoCo, in windows of two inner steps. A replica's name is one letter,
which picks its samples.
"""

import math
import sys
import time

import torch

from lightship.torch import Checkpoints, DiLoCo

torch.set_default_dtype(torch.float64)
model = torch.nn.Linear(2, 1)
torch.nn.utils.vector_to_parameters(torch.zeros(3), model.parameters())
inner = torch.optim.SGD(model.parameters(), lr=0.1)
outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.5)
checkpoints = Checkpoints(sys.argv[2], every=10, keep=1)


def report(window):
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    sys.stdout.write(f"step {window} {' '.join(map(str, weights))}\n")
    sys.stdout.flush()


with DiLoCo(model, inner, outer, sync_every=2, audit_every=5, checkpoints=checkpoints) as diloco:
    first = None
    for inner_step in diloco.steps(2 * int(sys.argv[1])):
        if first is None:
            first = inner_step
        elif inner_step % 2 == 0:
            report(diloco.step)
        i = (inner_step + 7 * ord(diloco.replica)) % 50
        inner.zero_grad()
        error = model(torch.tensor([math.sin(i), math.cos(2 * i)])) - math.cos(3 * i)
        (error.square().sum() / 2).backward()
        inner.step()
        time.sleep(0.01)
    if diloco.outcome == "finished":
        report(diloco.step)
