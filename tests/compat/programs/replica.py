"""Usage: replica.py STEPS CHECKPOINT_FOLDER

Trains a PyTorch model with Replica, Loader and Checkpoints.
"""

import sys
import time

import torch

from lightship.torch import Checkpoints, Loader, Replica

torch.set_default_dtype(torch.float64)
i = torch.arange(50.0)
dataset = torch.utils.data.TensorDataset(torch.stack([i.sin(), (2 * i).cos()], 1), (3 * i).cos())
model = torch.nn.Linear(2, 1)
torch.nn.utils.vector_to_parameters(torch.zeros(3), model.parameters())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
checkpoints = Checkpoints(sys.argv[2], every=10, keep=1)

with Replica(model, optimizer, global_batches=6, audit_every=5, checkpoints=checkpoints) as replica:
    loader = Loader(replica, dataset, batch_size=1, shuffle=False)
    for _ in replica.steps(int(sys.argv[1])):
        optimizer.zero_grad()
        for inputs, targets in loader:
            ((model(inputs) - targets).square().sum() / 2).backward()
        if replica.commit():
            optimizer.step()
            weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
            sys.stdout.write(f"step {replica.step} {' '.join(map(str, weights))}\n")
            sys.stdout.flush()
            time.sleep(0.02)
