"""Trains a small CNN on Fashion-MNIST, while replicas come and go.

lightship run --replicas 3 --kill-every 10s -- python examples/pytorch/fashion_mnist.py
"""

import argparse
import gzip
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from lightship.torch import Checkpoints, Loader, Replica

DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")


def read_dataset(folder: Path, part: str) -> TensorDataset:
    """`part` is "train" or "t10k"."""

    def read(name: str, header_bytes: int) -> torch.Tensor:
        path = folder / f"{part}-{name}-ubyte.gz"
        if not path.exists():
            sys.exit(f"there is no {path}; apt-get install dataset-fashion-mnist, or give --data")
        content = bytearray(gzip.decompress(path.read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return TensorDataset(images, read("labels-idx1", 8).long())


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.classifier = nn.Sequential(
            nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.classifier(self.features(images / 255))
        return scores


def report_accuracy(model: nn.Module, folder: Path) -> None:
    images, labels = read_dataset(folder, "t10k").tensors
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(some).argmax(1) for some in images.split(500)])
    print(f"test accuracy {(guesses == labels).float().mean():.4f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--data", type=Path, default=DEBIAN_DATA)
    parser.add_argument("--workers", type=int, default=1, help="processes that load data")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="save there, and resume from there")
    flags = parser.parse_args()

    torch.set_num_threads(1)  # The replicas may share a machine.
    torch.manual_seed(0)
    dataset = read_dataset(flags.data, "train")
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)

    # With global_batches and a seed, every run trains the same model, whichever replicas fail.
    with Replica(
        model,
        optimizer,
        state={"scheduler": scheduler},
        global_batches=4,
        seed=0,
        heal="rolling",  # A joiner follows with no batches while its state arrives.
        checkpoints=Checkpoints(flags.checkpoints, every=100) if flags.checkpoints else None,
    ) as replica:
        loader = Loader(replica, dataset, batch_size=32, num_workers=flags.workers)
        for step in replica.steps(flags.steps):
            optimizer.zero_grad()
            for images, labels in loader:
                loss = functional.cross_entropy(model(images), labels)
                loss.backward()
                replica.record("loss", loss)
            if replica.commit():
                replica.clip_grad_norm_(1.0)
                optimizer.step()
                scheduler.step()
                if replica.is_primary and step % 100 == 0:
                    print(f"step {step}: {replica.num_participants} replicas, {replica.metrics}")
        if replica.outcome == "finished" and replica.is_primary:
            report_accuracy(model, flags.data)
        return os.EX_TEMPFAIL if replica.outcome == "drained" else 0


if __name__ == "__main__":
    sys.exit(main())
