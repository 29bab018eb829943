"""Trains the CNN of fashion_mnist.py with streaming DiLoCo, for replicas on slow links.

lightship run --replicas 3 --kill-every 10s -- python examples/pytorch/diloco.py
"""

import argparse
import os
import sys
from pathlib import Path

import torch
from fashion_mnist import DEBIAN_DATA, Network, read_dataset, report_accuracy
from torch.nn import functional

from lightship.torch import DiLoCo, Loader


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="inner steps")
    parser.add_argument("--sync-every", type=int, default=20)
    parser.add_argument("--delay", type=int, default=1, help="less than half of --sync-every")
    parser.add_argument("--data", type=Path, default=DEBIAN_DATA)
    flags = parser.parse_args()

    torch.set_num_threads(1)  # The replicas may share a machine.
    torch.manual_seed(0)
    dataset = read_dataset(flags.data, "train")
    model = Network()
    inner = torch.optim.AdamW(model.parameters(), lr=2e-3)
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.6, nesterov=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(inner, flags.steps)

    with DiLoCo(
        model,
        inner,
        outer,
        sync_every=flags.sync_every,
        fragments=[model.features, model.classifier],
        delay=flags.delay,  # So many inner steps run while a fragment is reduced.
        blend=0.5,
        wire="int4",
        state={"scheduler": scheduler},
        seed=0,
    ) as diloco:
        loader = Loader(diloco, dataset, batch_size=32)
        for step in diloco.steps(flags.steps):
            inner.zero_grad()
            for images, labels in loader:
                loss = functional.cross_entropy(model(images), labels)
                loss.backward()
                diloco.record("loss", loss)
            inner.step()
            scheduler.step()
            if diloco.is_primary and step % 200 == 0 and diloco.metrics:
                print(f"inner step {step}: {diloco.num_participants} replicas, {diloco.metrics}")
        if diloco.outcome == "finished" and diloco.is_primary:
            report_accuracy(model, flags.data)
        return os.EX_TEMPFAIL if diloco.outcome == "drained" else 0


if __name__ == "__main__":
    sys.exit(main())
