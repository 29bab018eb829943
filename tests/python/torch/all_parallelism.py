"""Every layout through kills, rejoins and a resume. scripts/acceptance runs this file."""

import os

import pytest

from parallel import PLANS
from parallel_runs import go_through_faults, go_through_layouts


@pytest.mark.parametrize("plan", PLANS)
def test_a_run_with_faults_matches_one_process(new_cluster, plan):
    go_through_faults(new_cluster, plan)


@pytest.mark.skipif("TEST_SLOW_LINK" not in os.environ, reason="the state would arrive at once")
@pytest.mark.parametrize("plan", ["tp+sp", "ep", "1f1b", "fsdp+tp"])
def test_a_heal_rolls_over_a_slow_link_while_one_rank_is_far_behind(new_cluster, plan):
    joiner = go_through_faults(new_cluster, plan, ballast=24 << 20)
    # The ranks' own collectives share the link, so the number varies widely.
    print(f"{plan}: rolled for {len(joiner.events(contributing=False))} steps")
    assert not any("did not stay current" in rank.output for rank in joiner)


@pytest.mark.parametrize(
    "plans",
    [
        ("fsdp", "fsdp+tp+sp", "fsdp+cp", "fsdp+tp", "tp+sp", "fsdp", "tp", "ddp", "one rank"),
        ("fsdp+ep", "ep", "fsdp+ep"),
        ("fsdp+1f1b", "tp+1f1b", "1f1b"),
    ],
    ids=" to ".join,
)
def test_a_checkpoint_moves_between_layouts(new_cluster, plans):
    go_through_layouts(new_cluster, *plans)
