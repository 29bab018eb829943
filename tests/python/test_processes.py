"""Kills, signals, forks and exits, with every trainer in a process of its own."""

import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time

import numpy as np
import pytest

import lightship
import regression
from harness import BINARY, ROOT, Lighthouse, wait_until
from lightship._collectives import Group
from lightship._gradients import Gradient, GradientSync
from trainer import emit, pause

# So long that a test passes only if the death is noticed by its closed sockets.
NO_TIMEOUTS = {"heartbeat_timeout": 3000, "straggler_timeout": 6000}


def test_training_through_a_kill_matches_one_process(job):
    regression.train_through_a_kill(
        lambda *arguments, **options: job.run(
            [sys.executable, regression.__file__, *arguments], **options
        )
    )


def test_the_manuals_example_runs_under_the_launcher(job, tmp_path):
    example = (ROOT / "docs/python.md").read_text().split("```python\n")[1].split("```")[0]
    (script := tmp_path / "train.py").write_text(example)
    command = [BINARY, "run", "--replicas", "2", "--", sys.executable, script]
    output = job.run(command, address="").wait().output
    assert len(re.findall(r"finished \[(?:(?:0\.9999\d*|1\.0000\d*|1\.) *){4}\]", output)) == 2


def announce_once_blocked(function):
    """Emits "blocked" once the main thread is in `function` and has let go of the GIL there."""
    owner, name = function.split(".")
    code = getattr(getattr(lightship, owner, GradientSync), name).__code__

    def watch():
        main = threading.main_thread().ident
        wait_until(lambda: sys._current_frames()[main].f_code is code)
        emit("blocked")

    sys.setswitchinterval(1000)
    threading.Thread(target=watch, daemon=True).start()


def blocks_in(place):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if place == "Manager.__init__":
        announce_once_blocked(place)
    with lightship.Manager() as manager:
        announce_once_blocked(place)
        manager.start_step()
        if place == "Work.wait":
            manager.allreduce(np.ones(1)).wait()
        if place == "GradientSync._decide":
            sync = GradientSync(manager)
            sync.set_gradients([Gradient("a", 1, "float64")])
            sync.commit({"a": np.ones(1)})
        manager.should_commit()


def stalls():
    manager = lightship.Manager()
    manager.start_step()
    pause()
    emit("verdict", committed=manager.should_commit())


def interrupt(process):
    process.wait_for("blocked")
    process.signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.wait(-signal.SIGINT).output


def test_ctrl_c_ends_the_wait_for_a_lighthouse(new_job):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        job = new_job(f"127.0.0.1:{unanswered.getsockname()[1]}")
        interrupt(job.spawn(blocks_in, "Manager.__init__", lighthouse_timeout=6000))


def test_ctrl_c_ends_the_wait_for_a_quorum_whose_reason_is_shown(job):
    process = job.spawn(blocks_in, "Manager.start_step", min_replicas=2)
    process.wait_for_text("min_replicas")
    interrupt(process)


@pytest.mark.parametrize("place", ["Work.wait", "Manager.should_commit", "GradientSync._decide"])
def test_ctrl_c_ends_the_wait_for_a_peer(job, place):
    peer = job.spawn(stalls, min_replicas=2, **NO_TIMEOUTS)
    interrupt(job.spawn(blocks_in, place, min_replicas=2, **NO_TIMEOUTS))
    peer.resume()
    peer.wait()


def heals(stall_in):
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def callback(name):
        if name == stall_in and manager.epoch and (manager.step or name == "load"):
            pause("blocked")

    with lightship.Manager() as manager:
        manager.register_state("s", save=lambda: callback("save"), load=lambda _: callback("load"))
        for _ in manager.steps():
            manager.should_commit()
            if manager.step == 1:
                emit("running")


def test_ctrl_c_ends_a_heal_whose_donor_is_stuck(job):
    donor = job.spawn(heals, "save", audit_every=0, **NO_TIMEOUTS)
    donor.wait_for("running")
    joiner = job.spawn(heals, None, audit_every=0, **NO_TIMEOUTS)
    donor.wait_for("blocked")
    # Its data port, its stream to the lighthouse, and its call to the donor.
    wait_until(lambda: len(sockets(joiner.pid)) >= 3)
    joiner.signal(signal.SIGINT)
    joiner.wait(-signal.SIGINT)
    interrupt(donor)


def test_ctrl_c_in_a_load_callback_stays_a_keyboard_interrupt(job):
    job.spawn(heals, None).wait_for("running")
    interrupt(job.spawn(heals, "load"))


def handles_a_signal():
    with lightship.Manager() as manager:
        signal.signal(signal.SIGUSR1, lambda *_: emit("handled", step=manager.step))
        announce_once_blocked("Manager.start_step")
        manager.start_step()
        emit("verdict", committed=manager.should_commit())


def test_a_handler_that_returns_runs_in_a_wait_and_disturbs_nothing(job):
    process = job.spawn(handles_a_signal, min_replicas=2)
    process.wait_for("blocked")
    process.signal(signal.SIGUSR1)
    process.wait_for("handled")
    job.spawn(stalls, min_replicas=2).resume()
    process.wait().wait_for("verdict", committed=True)


def runs_until_drained():
    with lightship.Manager() as manager:
        for step in manager.steps():
            assert manager.should_commit()
            if step == 0:
                emit("running")
    emit("end", outcome=manager.outcome)


def test_sigterm_drains(job):
    process = job.spawn(runs_until_drained)
    process.wait_for("running")
    process.signal(signal.SIGTERM)
    process.wait().wait_for("end", outcome="drained")


def ends_by(way, in_with):
    manager = lightship.Manager()
    with manager if in_with else contextlib.nullcontext():
        for _ in manager.steps(2):
            manager.should_commit()
        emit("end", outcome=manager.outcome)
        if way == "exception":
            raise OSError("the last checkpoint could not be written")
        sys.exit(way)


@pytest.mark.parametrize(
    ("way", "in_with", "finished"),
    [
        (0, True, True),
        (0, False, True),
        (1, True, False),
        ("exception", True, False),
        ("exception", False, False),
    ],
)
def test_only_a_clean_end_marks_the_job_finished(job, way, in_with, finished):
    options = {"run_id": "one", "restart_grace": 0, "max_replicas": 1}
    job.spawn(ends_by, way, in_with, **options).wait(1 if way else 0)
    late = job.spawn(ends_by, 0, True, **options).wait().wait_for("end")
    assert late["outcome"] == ("finished_elsewhere" if finished else "finished")


def exits_with(what):
    manager = lightship.Manager()
    manager.start_step()
    started = Group(manager, "lane").submit("allreduce", np.ones((500, 500)).T)
    work = started.work
    if what == "a waiting thread":
        for wait in (work.wait, manager.should_commit):
            threading.Thread(target=wait, daemon=True).start()
    if what == "a callback":
        started.when_done(time.time)
    assert not work.done()


@pytest.mark.parametrize("what", ["a work", "a waiting thread", "a callback"])
def test_the_interpreter_exits_cleanly_with_a_work_in_flight(job, what):
    peer = job.spawn(stalls, min_replicas=2, **NO_TIMEOUTS)
    output = job.spawn(exits_with, what, min_replicas=2, **NO_TIMEOUTS).wait().output
    assert "Fatal" not in output
    assert "leaked" not in output
    peer.resume()
    peer.wait().wait_for("verdict", committed=False)


def sockets(pid="self"):
    found = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return {link for link in found if link.startswith("socket:")}


def forks_a_worker(forks):
    manager = lightship.Manager()
    manager.start_step()
    assert manager.allreduce(np.ones(1)).wait()
    assert manager.should_commit()
    manager.start_step()
    if not forks:
        emit("result", ok=manager.allreduce(np.ones(1)).wait(), committed=manager.should_commit())
        return
    ours = sockets()
    pair = socket.socketpair()
    theirs = {os.readlink(f"/proc/self/fd/{end.fileno()}") for end in pair}
    if os.fork() == 0:
        emit("child", library=len(ours), kept=len(ours & sockets()), users=len(theirs & sockets()))
        signal.pause()
    pause()


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_a_forked_worker_does_not_hide_its_parents_death(new_job, tmp_path, transport):
    listen = "127.0.0.1:0" if transport == "tcp" else f"unix:{tmp_path}/s"
    with contextlib.closing(Lighthouse(listen)) as lighthouse:
        job = new_job(lighthouse.address)
        survivor = job.spawn(forks_a_worker, False, min_replicas=2, **NO_TIMEOUTS)
        victim = job.spawn(forks_a_worker, True, min_replicas=2, **NO_TIMEOUTS)
        child = victim.wait_for("child")
        assert (child["library"] >= 3, child["kept"], child["users"]) == (True, 0, 2)
        victim.kill()
        survivor.wait().wait_for("result", ok=False, committed=False)


def misuses_after_fork():
    with lightship.Manager(max_replicas=1) as manager:
        sync = GradientSync(manager)
        for step in manager.steps(2):
            work = manager.allreduce(np.ones((2, 2)).T)
            if step == 0 and (child := os.fork()) == 0:
                calls = [manager.start_step, manager.should_commit, manager.batches, sync.commit]
                calls += [work.wait, manager.process_group.barrier, lightship.Manager]
                for call in calls:
                    with pytest.raises(lightship.UsageError, match="forked"):
                        call()
                sys.exit(42)  # Through the loop, the block, the exit handlers and the destructors.
            if step == 0:
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
            assert sync.commit()


def test_a_forked_child_is_refused_and_its_exit_harms_nothing(job):
    job.spawn(misuses_after_fork).wait()


def forks_before_connecting():
    if (child := os.fork()) == 0:
        ends_by(0, True)
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_forked_before_any_manager_may_have_its_own(job):
    job.spawn(forks_before_connecting, max_replicas=1).wait().wait_for("end", outcome="finished")
