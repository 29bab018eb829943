"""For random programs, a run through a heal and a resume equals an unbroken one.

TEST_CASES=2000 runs more of them, and TEST_FIRST_CASE says where to start.
"""

import os
from functools import partial

import pytest
import torch

import exact
import random_programs
from cluster import wait
from trainer import emit

FIRST_CASE = int(os.environ.get("TEST_FIRST_CASE", 0))
CASES = range(FIRST_CASE, FIRST_CASE + int(os.environ.get("TEST_CASES", 20)))

pytestmark = pytest.mark.core


def run_cases(role, cases):
    # The wrappers of torch.compile are what changes the state's names. Compiling would take long.
    torch.compiler.set_stance("force_eager")
    for case in cases:
        emit("case", case=case)
        getattr(exact, role)(f"case{case}", partial(random_programs.build, case))


@pytest.mark.parametrize("cases", [list(CASES[i : i + 30]) for i in range(0, len(CASES), 30)])
def test_a_heal_and_a_resume_change_nothing(cluster, cases):
    roles = enumerate(["be_donor", "be_successor"])
    replicas = [cluster.start(run_cases, index, role=role, cases=cases) for index, role in roles]
    for case in cases:  # Each case gets the whole of the harness's patience.
        replicas[1][0].wait_for("case", case=case)
    wait(replicas)
