"""The runner of the GPU tests and benchmarks, in the short form that needs no GPU."""

import os
import subprocess
import sys

import pytest

import harness

RUN = [sys.executable, harness.ROOT / "tests/nccl/run", "--dry-run"]


@pytest.mark.timeout(1500)
def test_every_stage_passes_and_reports_figures(tmp_path):
    code = subprocess.run([*RUN, "--out", tmp_path], check=False).returncode
    assert code == 0, "\n".join(file.read_text()[-5000:] for file in tmp_path.iterdir())
    lines = (tmp_path / "summary.txt").read_text().splitlines()
    stages = [index for index, line in enumerate(lines) if not line.startswith(" ")]
    assert len(stages) == 9
    assert all(lines[index + 1].startswith("    ") for index in stages)
    assert len(list(tmp_path.iterdir())) <= 8


def test_the_stages_go_on_after_one_has_failed(tmp_path):
    broken = os.environ | {"LIGHTSHIP_HEAL": "nonsense"}
    command = [*RUN, "--out", tmp_path, "step", "probe"]
    assert subprocess.run(command, env=broken, check=False).returncode == 1
    summary = (tmp_path / "summary.txt").read_text()
    assert "step: FAILED" in summary
    assert "probe: passed" in summary
    assert "nonsense" in (tmp_path / "speed.log").read_text()
