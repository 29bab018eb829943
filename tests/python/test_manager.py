"""Options, steps, state and logs, with Managers in this process."""

import gc
import json
import logging
import re
import threading
import weakref
from datetime import timedelta

import numpy as np
import pytest

import lightship
from harness import ROOT, wait_until
from lightship import JobError, StateError, UsageError


def test_python_has_every_option_of_the_library():
    header = (ROOT / "client/include/lightship/options.h").read_text()
    assert set(re.findall(r"> (\w+) = \{\};", header)) == set(lightship.Options.__annotations__)


def test_options_work_as_people_type_them(job, monkeypatch):
    monkeypatch.setenv("LIGHTSHIP_REPLICA", "loses")
    monkeypatch.setenv("LIGHTSHIP_BATCHES_PER_REPLICA", "3")
    common = {"batches_per_replica": None, "max_replicas": np.int64(2)}
    first = job.manager(
        replica=7, heal=" Overlapped\n", restart_grace=timedelta(minutes=1), **common
    )
    job.manager(address=f" http://{job.options['address']}", restart_grace="60 S", **common).close()
    with pytest.raises(UsageError, match="restart_grace"):
        job.manager(restart_grace=0.5, **common)
    assert first.replica == "7"
    assert first.start_step()
    assert first.batches() == [0, 1, 2]


def test_encrypt_is_shared_and_has_a_variable(job, monkeypatch):
    job.manager(encrypt=True)
    with pytest.raises(UsageError, match="encrypt is false here and true in the job"):
        job.manager()
    monkeypatch.setenv("LIGHTSHIP_ENCRYPT", " On ")
    job.manager()


def test_retry_timeout_and_balance_are_shared(job):
    job.manager(global_batches=4, balance="SPEED", retry_timeout=timedelta(hours=1))
    job.manager(global_batches=4, balance="speed", retry_timeout="60 min")
    with pytest.raises(UsageError, match=r"retry_timeout is 10 min here.*balance is even here"):
        job.manager(global_batches=4)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"min_replica": 2}, "did you mean min_replicas"),
        ({"min_replicas": 1.5}, "min_replicas is 1.5; it must be a whole number"),
        ({"min_replicas": 2**40}, "min_replicas"),
        ({"min_replicas": 0}, "at least 1"),
        ({"heal": "fast"}, "one of 'blocking', 'overlapped'"),
        ({"balance": "fair"}, "one of 'even', 'speed'"),
        ({"balance": " Speed"}, "divides global_batches"),
        ({"retry_timeout": "a while"}, "retry_timeout"),
        ({"restart_grace": float("nan")}, "seconds or a timedelta"),
        ({"restart_grace": -1}, "restart_grace"),
        ({"restart_grace": "soon"}, "restart_grace"),
        ({"drain_on_sigterm": "no"}, "True or False"),
        ({"job": b"x"}, "a string"),
        ({"ranks_per_replica": 2}, "needs a name"),
    ],
)
def test_a_bad_option_is_named(job, options, why):
    with pytest.raises(UsageError, match=why):
        job.manager(**options)


def test_steps_repeat_after_a_veto_and_end_with_an_outcome(manager):
    seen = []
    for step in manager.steps(3):
        seen.append((step, manager.batches()))
        if len(seen) == 2:
            manager.report_error(OSError("bad \udcff disk"))
        assert manager.should_commit() == (len(seen) != 2)
        assert ("OSError: bad" in (manager.last_error or "")) == (len(seen) == 2)
        assert manager.outcome is None
    assert seen == [(0, [0]), (1, [1]), (1, [1]), (2, [2])]
    assert (manager.outcome, manager.step, manager.num_participants) == ("finished", 3, 1)
    assert (manager.is_primary, manager.contributing, manager.epoch > 0) == (True, True, True)


def test_calls_out_of_order_raise_in_pythons_spelling_and_change_nothing(manager):
    with pytest.raises(UsageError, match=r"should_commit\(\) .* call start_step\(\) first"):
        manager.should_commit()
    assert manager.start_step()
    for call in (
        manager.start_step,
        manager.finish,
        lambda: manager.register_state("w", np.ones(1)),
    ):
        with pytest.raises(UsageError, match="inside a step"):
            call()
    assert manager.should_commit()


def test_an_exception_in_a_step_frees_the_peers_and_the_loop_can_go_on(job):
    refused = threading.Event()

    def run(manager, index):
        if index == 0:
            with pytest.raises(ZeroDivisionError):
                for _ in manager.steps():
                    raise ZeroDivisionError
            refused.wait()
        else:
            assert manager.start_step()
            assert not manager.allreduce(np.ones(1)).wait()
            assert not manager.should_commit()
            assert "left in the middle" in manager.last_error
            refused.set()
        return [(step, manager.should_commit()) for step in manager.steps(1)]

    assert job.on_threads(run, 2) == [[(0, True)]] * 2


def test_a_loop_that_is_collected_late_vetoes_no_other_step(manager):
    old = manager.steps()
    next(old)
    assert manager.should_commit()
    assert manager.start_step()
    old.close()
    assert manager.should_commit()


def test_finish_and_drain_end_the_loop(new_job):
    for end, outcome in (("finish", "finished"), ("request_drain", "drained")):
        manager = new_job().manager(max_replicas=1)
        for step in manager.steps(1000):
            assert manager.should_commit()
            if step == 1:
                getattr(manager, end)()
        assert (manager.outcome, manager.step < 4) == (outcome, True)
        assert manager.drain_requested == (outcome == "drained")


def test_recorded_values_come_back_reduced(job):
    def run(manager, index):
        assert manager.start_step()
        manager.record("loss", np.array([2.0 + 4 * index]), weight=1 + 2 * index)
        manager.record("tokens", 10, op="SUM")
        with pytest.raises(UsageError, match="one number"):
            manager.record("loss", np.ones(2))
        assert manager.should_commit()
        return manager.metrics

    assert job.on_threads(run, 2) == [{"loss": 5, "tokens": 20}] * 2


def test_an_extended_deadline_holds_until_the_outer_block_ends(job):
    waiting, dropped = threading.Event(), threading.Event()

    def run(manager, index):
        if index == 0:
            assert manager.start_step()
            waiting.set()
            assert manager.should_commit()
            assert manager.start_step()
            assert not manager.should_commit()
            assert "straggler_timeout" in manager.last_error
            dropped.set()
            return
        with manager.extend_deadline(timedelta(hours=1)):
            assert manager.start_step()
            with manager.extend_deadline(0.01):
                waiting.wait()
            assert not dropped.wait(4)  # The time that passes is what is under test.
            assert manager.should_commit()
        dropped.wait()

    job.on_threads(run, 2, straggler_timeout=2, heartbeat_timeout=2)


def test_a_checkpoint_resumes_the_steps_and_batches(new_job):
    first, second = (new_job().manager(max_replicas=1, batches_per_replica=2) for _ in range(2))
    for _ in first.steps(3):
        assert first.should_commit()
    saved = json.loads(json.dumps(first.state_dict()))
    for damaged in ({}, None, {"progress": "*"}, {"progress": saved["progress"][:8]}):
        with pytest.raises(StateError):
            second.load_state_dict(damaged)
    second.load_state_dict(saved)
    assert second.start_step()
    assert (second.step, second.batches()) == (3, [6, 7])


def test_both_forms_of_state_are_healed_and_audited(job):
    def run(manager, index):
        strided, odd = np.full((2, 4), index + 1.0), np.full(3, index + 1, "int16")
        state = {"moments": np.full(2, index + 1.0), "lr": index + 1}
        manager.register_state("strided", strided[:, ::2])
        manager.register_state("odd", odd)
        manager.register_state("optimizer", save=lambda: state, load=state.update)
        manager.register_state("mine", save=lambda: index, load=id, replicated=False)
        for _ in manager.steps(3):
            assert manager.should_commit(), manager.last_error
            state["moments"] += 1
            if index:  # An equal dict in another order.
                state["moments"] = state.pop("moments")
        assert (strided[:, 1::2] == index + 1).all()
        return strided[:, ::2].tolist(), odd.tolist(), state["moments"].tolist(), state["lr"]

    first, second = job.on_threads(run, 2, audit_every=1)
    assert first == second


def test_the_audit_names_the_path_that_differs(job):
    def run(manager, index):
        state = {"moments": np.zeros(2)}
        manager.register_state("optimizer", save=lambda: state, load=state.update)
        with pytest.raises(StateError, match="optimizer/moments"):
            for _ in manager.steps(10):
                if manager.should_commit():
                    state["moments"] += index

    job.on_threads(run, 2, audit_every=1)


def test_bad_state_raises_at_once_and_the_manager_stays_usable(manager):
    with pytest.raises(StateError, match=r"scheduler\['lambdas'\]\[0\]"):
        manager.register_state("scheduler", save=lambda: {"lambdas": [abs]}, load=id)
    with pytest.raises(UsageError, match=r"'weights'.*read-only"):
        manager.register_state("weights", np.frombuffer(bytes(8)))
    with pytest.raises(UsageError, match="either an array"):
        manager.register_state("weights", save=dict)
    manager.register_state("weights", np.ones(1))
    with pytest.raises(UsageError, match="in use"):
        manager.register_state("weights", np.ones(1))
    assert manager.start_step()
    assert manager.should_commit()


@pytest.mark.parametrize(
    ("register", "why"),
    [
        (lambda m, n: m.register_state("w", np.ones(n)), "2 x float64 here but 1 x float64"),
        (
            lambda m, n: m.register_state("w", save=dict, load=lambda state: state["absent"]),
            r"KeyError: 'absent' \(.*test_manager.py, line",
        ),
    ],
)
def test_a_failed_load_stops_the_joiner_alone(job, register, why):
    joiner_gone = threading.Event()
    donor = job.manager()
    register(donor, 1)
    assert donor.start_step()

    def train():
        donor.should_commit()
        while not joiner_gone.is_set():
            donor.start_step()
            donor.should_commit()

    thread = threading.Thread(target=train)
    thread.start()
    try:
        joiner = job.manager()
        register(joiner, 2)
        with pytest.raises(StateError, match=why):
            joiner.start_step()
    finally:
        joiner_gone.set()
        thread.join()
    assert any(donor.start_step() and donor.should_commit() for _ in range(2))


def test_a_newer_process_under_the_same_name_ends_the_old_one(job):
    old = job.manager(replica="a", min_replicas=2)
    job.manager(replica="a", min_replicas=2)
    with pytest.raises(JobError):
        old.start_step()


def test_a_dropped_manager_leaves_even_if_its_callbacks_refer_to_it(job):
    manager = lightship.Manager(**job.options, drain_on_sigterm=False)
    manager.register_state("cycle", save=lambda held=manager: held.step, load=id)
    session, alive = manager.__lightship_session__().native, weakref.ref(manager)
    del manager
    gc.collect()
    assert alive() is None
    with pytest.raises(UsageError, match="closed"):
        session.start_step(1)


def test_a_calls_lines_are_logged_before_it_returns(manager, caplog):
    assert manager.start_step()
    manager.report_error("100%s sure")
    assert not manager.should_commit()
    (record,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert record.name == "lightship"
    assert "100%s sure" in record.getMessage()


def test_lines_are_logged_while_a_call_blocks_and_a_handler_may_use_the_manager(job, caplog):
    manager = job.manager(min_replicas=2)
    caplog.set_level(logging.INFO, "lightship")

    def leave(record):
        if "min_replicas" in record.getMessage() and manager.step == 0:
            threading.Thread(target=manager.close).start()
        return True

    caplog.handler.addFilter(leave)
    try:
        with pytest.raises(UsageError, match="closed"):
            manager.start_step()
        wait_until(lambda: "min_replicas" in caplog.text)
    finally:
        caplog.handler.removeFilter(leave)
