"""The arithmetic behind the figures of scripts/benchmark."""

import pytest

from compare import curves, timeline
from compare.curves import WINDOW, Point
from compare.search import search
from compare.timeline import Record

CHOICES = {"heartbeat": (200, 100, 50), "join": (120, 60, 240)}


def test_the_search_keeps_each_best_value_and_tries_nothing_twice():
    tried = []

    def loss(timeouts):
        tried.append(tuple(timeouts.values()))
        return abs(timeouts["heartbeat"] - 90) + abs(timeouts["join"] - 200)

    assert search(CHOICES, loss)["best"] == {"heartbeat": 100, "join": 240}
    assert tried == [(200, 120), (100, 120), (50, 120), (100, 60), (100, 240)]


def test_timeouts_with_which_the_job_does_not_work_never_win():
    found = search(CHOICES, lambda t: None if t["join"] < 100 else sum(t.values()))
    assert found["best"] == {"heartbeat": 50, "join": 120}
    with pytest.raises(RuntimeError, match="none of the sweep's timeouts"):
        search(CHOICES, lambda _: None)


def test_a_restart_costs_its_pause_and_the_steps_that_it_repeats():
    before = [Record(step, step, 0, 100, 0, 0) for step in range(1, 11)]
    # After a pause of 20 s it goes on from the checkpoint of step 7.
    after = [Record(23 + step, step, 0, 200, 0, 0) for step in range(8, 13)]
    assert timeline.restart_cost(before + after[:-1], before[-1], 1) is None
    assert timeline.restart_cost(before + after, before[-1], 1) == (23, 3)
    # The old process may finish a step after the strike.
    assert timeline.restart_cost(before + after, before[-2], 1) == (23, 3)


def test_a_goal_is_reached_by_the_mean_of_many_steps_and_not_by_one():
    points = [Point(step, step, 0 if step == 5 or step > 200 else 2) for step in range(1, 400)]
    assert curves.reached(points, 1).step == 200 + WINDOW // 2
    assert curves.reached(points[:220], 1) is None


def test_a_step_counts_once_and_from_its_first_commit():
    points = [Point(9, 1, 3), Point(2, 2, 5), Point(1, 1, 1)]
    assert curves.curve(points) == [(1, 1, 2), (2, 2, 5)]


def test_a_missing_replica_slows_the_run_only_for_its_share_of_the_time():
    assert curves.seconds_with(0, 100, 200) == pytest.approx(100)
    assert curves.seconds_with(1, 100, 200) == pytest.approx(200)
    # Half of 133 s at full speed and half at half speed are 100 s of work.
    assert curves.seconds_with(0.5, 100, 200) == pytest.approx(400 / 3)
