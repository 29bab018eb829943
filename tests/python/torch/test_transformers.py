"""One quick case of lightship.transformers. all_transformers.py has the rest."""

import json

import pytest

from adapters import assert_same_logs, assert_same_weights, through_kills


@pytest.fixture
def fork_server(framework_server):
    return framework_server


def train(**keywords):
    import transformers_runs

    transformers_runs.train(**keywords)


def test_trains_as_the_stock_trainer_through_kills(cluster):
    settings = {"num_train_epochs": 6, "save_strategy": "steps", "save_steps": 1}
    settings |= {"eval_strategy": "epoch", "disable_tqdm": False}
    stock = cluster.start(train, stock=True, **settings | {"save_strategy": "no"})
    lives, ended = through_kills(cluster, train, 2, **settings)
    stock.wait()
    assert_same_weights(cluster.scratch, range(3), "stock", tolerance=1e-6)
    assert_same_logs(lives, ended, stock[0], lost=1)
    # The first victim was the primary, between a commit and its save.
    for step in range(1, 31):
        saved = cluster.scratch / f"out/checkpoint-{step}/trainer_state.json"
        assert json.loads(saved.read_text())["global_step"] == step
