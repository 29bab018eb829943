"""Trainers under a limit on their address space, and variables that are misspelt."""

import os
import resource
import subprocess
from pathlib import Path

import numpy as np

import lightship
from harness import BINARY, environment
from trainer import emit


def train_with_room_for(mebibytes):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + (mebibytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        with lightship.Manager() as manager:
            for _ in manager.steps(2):
                manager.allreduce(np.ones(2)).wait()
                manager.should_commit()
        emit("end", result=manager.outcome)
    except lightship.LightshipError as error:
        emit("end", result=str(error))


def test_a_trainer_under_a_cap_trains_or_names_the_cap(new_job):
    trainers = [new_job().spawn(train_with_room_for, room) for room in (4, 40, 100, 160, 600)]
    results = [trainer.wait().events("end")[0]["result"] for trainer in trainers]
    assert all(result == "finished" or "(ulimit -v)" in result for result in results), results
    assert results[0] != "finished" and results[-1] == "finished"


def connect():
    # A blank value sets no option, but would be warned of under an unknown name.
    names = [f"LIGHTSHIP_{name.upper()}" for name in lightship.Options.__annotations__]
    os.environ.update({name: " " for name in names if name not in os.environ})
    lightship.Manager().close()


def test_only_the_misspelt_variable_is_warned_of(job):
    output = job.spawn(connect, retry_timeuot=5).wait().output
    (warning,) = [line for line in output.splitlines() if "is unknown" in line]
    assert "LIGHTSHIP_RETRY_TIMEUOT" in warning and warning.endswith("LIGHTSHIP_RETRY_TIMEOUT")


def test_a_command_warns_too(lighthouse):
    variables = environment(address=lighthouse.address, token_fiel="x")
    ran = subprocess.run([BINARY, "status"], env=variables, capture_output=True, check=True)
    assert b"the nearest name is LIGHTSHIP_TOKEN_FILE" in ran.stderr
