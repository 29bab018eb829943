"""Takes a script that uses any framework's adapter through kills, with no change to the script."""

import os
import struct
import sys
import time

import pytest
import torch

import harness
from fork_server import Forked
from lightship.torch._run import Run
from trainer import emit
from training import die, join_ranks, me, scratch

REPLICAS = 3


# The trainer's side.


def suffer(kills):
    """Call it before the script. Replicas then die by themselves, one at a time, when all are in.

    In turn it is the primary or another, before the vote or right after it. Survivors take two
    steps alone, and then wait for the victim's new process so that the run cannot end without it.
    """
    begin, commit, alone, together = Run.begin, Run.commit, [0], [0]

    def watched_begin(run):
        if run.replica.epoch == 0:
            (scratch() / f"away-{me()}").unlink(missing_ok=True)
        return begin(run)

    def watched_commit(run):
        perhaps_die(run, "before")
        if not commit(run):
            return False
        everyone = run.replica.num_participants == REPLICAS and run.replica.contributing
        together[0], alone[0] = (together[0] + 1, 0) if everyone else (0, alone[0] + 1)
        emit("commit", step=run.progress.step, contributing=run.replica.contributing)
        perhaps_die(run, "after")
        if alone[0] >= 2:
            harness.wait_until(lambda: not any(scratch().glob("away-*")), "the victim")
            time.sleep(0.02)  # Leaves the processor to the joiner.
        return True

    def perhaps_die(run, moment):
        if together[0] < 2 or run.replica.num_participants < REPLICAS or run.stopping:
            return
        done = [int(path.read_text() or run.progress.step) for path in scratch().glob("kill-*")]
        turn = len(done)
        if turn >= kills or run.progress.step < max(done, default=0) + 4:
            return
        if moment != ("after", "before")[turn % 2] or run.is_primary != (turn % 3 != 2):
            return
        try:
            with open(scratch() / f"kill-{turn}", "x") as claim:
                claim.write(str(run.progress.step))
        except FileExistsError:
            return
        (scratch() / f"away-{me()}").touch()
        die()

    Run.begin, Run.commit = watched_begin, watched_commit


def as_if_launched():
    """Gives the frameworks the variables and the process group that they get under a launcher."""
    os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
    join_ranks()


def save_weights(model, name=None):
    """For `assert_same_weights`. All ranks call it, so that shards can be gathered."""
    weights = {
        key.removeprefix("module."): (
            value.full_tensor() if hasattr(value, "full_tensor") else value
        ).detach()
        for key, value in model.named_parameters()
        if value.requires_grad
    }
    if os.environ["RANK"] == "0":
        torch.save(weights, scratch() / f"weights-{name or me()}.pt")


# The test's side.


def through_kills(cluster, function, kills, ranks=1, **keywords):
    """Runs three replicas of a function that calls suffer(kills), and restarts those that die.

    Returns the first ranks of all their lives, and of the three that came to the end.
    """

    def start(index):
        return cluster.start(function, index, ranks, kills=kills, **keywords)

    for index in range(REPLICAS):
        (cluster.scratch / f"away-{index}").touch()
    running = {index: start(index) for index in range(REPLICAS)}
    lives, ended = [each[0] for each in running.values()], []

    def exits():
        return [index for index in running if any(map(Forked._ending, running[index]))]

    while running:
        index = harness.wait_until(exits, "an exit")[0]
        replica = running.pop(index)
        # A victim's sibling may fail before the victim is seen to have died.
        if (cluster.scratch / f"away-{index}").exists() and replica.events():
            replica.kill()
            running[index] = start(index)
            lives.append(running[index][0])
        else:
            ended.append(replica.wait()[0])
    assert len(lives) == REPLICAS + kills, "the run was too short for all the kills"
    assert all(life.events("commit", contributing=True) for life in lives)
    return lives, ended


def run_example(job, example, *arguments):
    """As its first lines start it, less the kills. Returns the output."""
    command = [harness.BINARY, "run", "--replicas", "3", "--", sys.executable]
    command += [harness.ROOT / "examples/pytorch" / example, *arguments]
    env = {"GLOO_SOCKET_IFNAME": "lo", "LIGHTSHIP_ADDRESS": ""}
    return job.run(command, env=env, min_replicas=3).wait().output


def assert_same_weights(folder, names, reference, tolerance=1e-9):
    """The replicas must be equal bit for bit, and the reference to rounding."""
    first, *others = [torch.load(folder / f"weights-{name}.pt") for name in names]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    expected = torch.load(folder / f"weights-{reference}.pt")
    torch.testing.assert_close(first, expected, rtol=tolerance, atol=tolerance)
    return max((first[name] - expected[name]).abs().max().item() for name in first)


def tensorboard_scalars(folder, tag):
    """For each file of events under `folder`, the tag's value by step. No step may come twice."""
    from tensorboardX.proto.event_pb2 import Event

    files = []
    for path in folder.rglob("events.*"):
        data, found = path.read_bytes(), []
        while len(data) >= 12 and len(data) >= (size := struct.unpack_from("<Q", data)[0]) + 16:
            event, data = Event.FromString(data[12 : 12 + size]), data[size + 16 :]
            found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
        files.append(found)
    steps = [step for found in files for step, _ in found]
    assert len(steps) == len(set(steps))
    return [*map(dict, files)]


def assert_tensorboard_went_on(cluster, folder, tag, last_step):
    """After two kills of the primary, of which the last came before a vote."""
    files = tensorboard_scalars(cluster.scratch / folder, tag)
    assert len(files) == 3
    # tensorboardX's flush does not wait for its queue, so a victim's last entries may be lost.
    last_kill = int((cluster.scratch / "kill-1").read_text())
    assert [*range(last_kill + 1, last_step + 1)] in [*map(list, files)]


def assert_same_logs(lives, ended, stock, lost, tolerance=1e-4):
    """For scripts that emit "step" everywhere, "log" on process zero, and "end" with a history.

    All is as in the `stock` process, and each log has one writer, but for so many that were `lost`
    with a primary.
    """

    def untimed(logs):
        return {k: v for k, v in logs.items() if "runtime" not in k and "per_second" not in k}

    def near(logs):
        return pytest.approx(untimed(logs), rel=tolerance)

    steps = {each["step"]: each for each in stock.events("step")}
    assert all(each == steps[each["step"]] for life in lives for each in life.events("step"))
    (expected,) = stock.events("end")
    for (end,) in (life.events("end") for life in ended):
        assert end["step"] == expected["step"]
        for ours, theirs in zip(end["history"], expected["history"], strict=True):
            assert untimed(ours) == near(theirs), (ours, theirs)
    assert sum(life.events("end")[0]["zero"] for life in ended) == 1

    def key(log):
        return log["step"], frozenset(log["logs"])

    due = {key(each): each["logs"] for each in stock.events("log")}
    written = [each for life in lives for each in life.events("log")]
    assert len(written) == len({*map(key, written)})
    assert all(untimed(each["logs"]) == near(due[key(each)]) for each in written)
    assert len({step for step, _ in due.keys() - map(key, written)}) <= lost
