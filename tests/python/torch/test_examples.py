"""The examples, as their docs start them."""

import re
import sys
from pathlib import Path

import pytest

import harness

EXAMPLES = harness.ROOT / "examples/pytorch"
needs_data = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(),
    reason="dataset-fashion-mnist is not installed",
)


def launch(job, flags, example, *arguments):
    command = [harness.BINARY, "run", *flags, "--", sys.executable, EXAMPLES / example, *arguments]
    env = {"GLOO_SOCKET_IFNAME": "lo", "LIGHTSHIP_ADDRESS": ""}
    return job.run(command, env=env, min_replicas=2).wait().output


def accuracy(output):
    return float(re.search(r"test accuracy ([0-9.]+)", output)[1])


def assert_the_loss_fell(output):
    first, *_, last = map(float, re.findall(r"'loss': ([0-9.]+)", output))
    assert first > 5 and last < 4.5


@needs_data
def test_fashion_mnist(job, tmp_path):
    arguments = ["--steps", "40", "--checkpoints", tmp_path]
    assert accuracy(launch(job, ["--replicas", "2"], "fashion_mnist.py", *arguments)) > 0.6
    assert (tmp_path / "step-00000040/lightship.json").exists()


@needs_data
def test_diloco(job):
    assert accuracy(launch(job, ["--replicas", "2"], "diloco.py", "--steps", "100")) > 0.6


def test_transformer(job):
    flags = ["--replicas", "2", "--ranks-per-replica", "2"]
    assert_the_loss_fell(launch(job, flags, "transformer.py", "--steps", "12"))


def test_transformer_under_torchrun(job):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    command = [*torchrun, EXAMPLES / "transformer.py", "--steps", "12"]
    process = job.run(command, env={"GLOO_SOCKET_IFNAME": "lo"}, replica="a")
    assert_the_loss_fell(process.wait().output)
