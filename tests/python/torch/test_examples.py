"""The examples, as their docs start them."""

import re
import sys
from pathlib import Path

import pytest

import harness
from streams import FULL_LENGTH

EXAMPLES = harness.ROOT / "examples/pytorch"
needs_data = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(),
    reason="dataset-fashion-mnist is not installed",
)


def launch(job, flags, example, *arguments, min_replicas=2):
    command = [harness.BINARY, "run", *flags, "--", sys.executable, EXAMPLES / example, *arguments]
    env = {"GLOO_SOCKET_IFNAME": "lo", "LIGHTSHIP_ADDRESS": ""}
    return job.run(command, env=env, min_replicas=min_replicas).wait().output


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


def test_transformer_in_8_bits(job):
    flags = ["--replicas", "2", "--ranks-per-replica", "2"]
    assert_the_loss_fell(launch(job, flags, "transformer.py", "--steps", "12", "--wire", "int8"))


def test_transformer_under_torchrun(job):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    command = [*torchrun, EXAMPLES / "transformer.py", "--steps", "12"]
    process = job.run(command, env={"GLOO_SOCKET_IFNAME": "lo"}, replica="a")
    assert_the_loss_fell(process.wait().output)


def llama(job, folder, flags, *arguments):
    """Returns the output, and the last validation loss."""
    text = folder / "validation.txt"
    text.write_bytes(b"\xef\xbb\xbfimport os\r\n\r\n" + b"def f():\n\n" * 50)
    arguments = ["--tp", "2", "--global-batches", "2", "--validation", text, *arguments]
    output = launch(job, flags, "llama.py", *arguments, min_replicas=1)
    *_, (loss, tokens) = re.findall(r"validation loss ([0-9.]+) over (\d+)", output)
    # Each paragraph has an end, and the first token of each of the 8 rows is no target.
    assert int(tokens) == 10 + 9 * 50 - 8
    return output, float(loss)


def test_llama(job, tmp_path):
    flags = ["--replicas", "1", "--ranks-per-replica", "2"]
    assert llama(job, tmp_path, flags, "--steps", "8", "--checkpoints", tmp_path)[1] < 5.4
    assert (tmp_path / "step-00000008/lightship.json").exists()


@pytest.mark.skipif(not FULL_LENGTH, reason="scripts/acceptance streams runs it")
@pytest.mark.timeout(1800)
def test_llama_through_kills(new_job, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "PATIENCE", 900)
    ranks, arguments = ["--ranks-per-replica", "4"], ["--steps", "70"]
    _, expected = llama(new_job(), tmp_path, ["--replicas", "1", *ranks], *arguments)
    flags = ["--replicas", "2", *ranks, "--kill-every", "5s", "--kill-until-step", "40"]
    output, loss = llama(new_job(), tmp_path, flags, *arguments, "--checkpoints", tmp_path)
    assert re.search(r"killed . at step", output)
    assert loss == pytest.approx(expected, abs=1e-3) and loss < 4
    print(f"RESULT: {loss} and {expected}, with", *re.findall(r"kills: +\d+", output))
