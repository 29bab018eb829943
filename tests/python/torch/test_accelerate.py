"""One quick case of lightship.accelerate. all_accelerate.py has the rest."""

import pytest

from adapters import assert_same_logs, assert_same_weights, through_kills


@pytest.fixture
def fork_server(framework_server):
    return framework_server


def train(**keywords):
    import accelerate_runs

    accelerate_runs.train(**keywords)


def test_trains_as_the_stock_accelerator_through_kills(cluster):
    stock = cluster.start(train, stock=True)
    lives, ended = through_kills(cluster, train, 2, save=True)
    stock.wait()
    assert_same_weights(cluster.scratch, range(3), "stock", tolerance=1e-6)
    assert_same_logs(lives, ended, stock[0], lost=1)
    saved = sorted(path.name for path in (cluster.scratch / "project/checkpoints").iterdir())
    assert saved == ["checkpoint_3", "checkpoint_4", "checkpoint_5"]
