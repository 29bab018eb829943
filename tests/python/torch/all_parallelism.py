"""Every layout through kills, rejoins and a resume. scripts/acceptance runs this file."""

import pytest

from parallel import PLANS
from parallel_runs import go_through_faults


@pytest.mark.parametrize("plan", PLANS)
def test_a_run_with_faults_matches_one_process(new_cluster, plan):
    go_through_faults(new_cluster, plan)
