"""One quick case of LightshipStrategy. all_lightning.py has the rest."""

import pytest

from lightning_runs import assert_as_stock


@pytest.fixture
def fork_server(framework_server):
    return framework_server


def test_a_job_with_kills_trains_logs_and_saves_as_one_process_does(cluster):
    assert_as_stock(cluster, kills=2, max_epochs=10, gradient_clip_val=0.5, using=["top"])
