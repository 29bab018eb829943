"""Streams and evaluation in a replica whose ranks do not all read different data."""

from collections import Counter

import pytest
import torch

from lightship.torch import Loader, Replica, Stream
from parallel import PLANS, Decoder, Divided, adamw, samples, summed_loss
from streams import FULL_LENGTH, Numbers, supervise
from trainer import emit
from training import die, me, scratch

SAMPLES = [(number, *pair) for number, pair in enumerate(samples())]


def train_and_evaluate(plan):
    plan = PLANS[plan]
    divided = Divided(plan, seed=0)
    stream = Stream(6, lambda shard: Numbers(SAMPLES[8 * shard : 8 * shard + 8]), shuffle_buffer=3)

    def measure(batch):
        _, inputs, targets = batch
        if plan.pp == 1:
            return {"loss": summed_loss(divided.modules[0](inputs), targets), "rows": len(inputs)}
        # The stages before the last return nothing, or zeros.
        return {"rows": len(inputs)} if divided.is_last else {"rows": 0} if me() else None

    with Replica(divided.modules, adamw(divided.modules), seed=1, global_batches=3) as replica:
        loader = Loader(replica, stream, 2 * replica.data_size, passes=2)
        for step in replica.steps():
            for module in divided.modules:
                module.zero_grad()
            for index, (numbers, inputs, targets) in zip(replica.batches(), loader, strict=False):
                emit("batch", key=[index, replica.data_rank], numbers=numbers.tolist())
                divided.backward(replica, inputs, targets)
            if (step, me(), replica.rank) == (2, 1, 0) and not (scratch() / "killed").exists():
                (scratch() / "killed").touch()
                die()
            if replica.commit() and step in (1, 3):
                totals = replica.evaluate(SAMPLES[:9], measure, 2 * replica.data_size)
                emit("totals", **totals)
    emit("end", outcome=replica.outcome, primary=replica.is_primary)


@pytest.mark.parametrize("plan", ["tp"] + FULL_LENGTH * ["fsdp+tp+sp", "1f1b", "fsdp+1f1b", "ddp"])
def test_ranks_with_one_data_rank_see_the_same_samples_and_count_once(new_cluster, plan):
    cluster = new_cluster(min_replicas=2)
    ran = supervise(cluster, train_and_evaluate, 2, PLANS[plan].ranks, plan=plan)
    ranks, slices = [rank for replica in ran for rank in replica], {}
    for event in (event for rank in ranks for event in rank.events("batch")):
        assert slices.setdefault(tuple(event["key"]), event["numbers"]) == event["numbers"]
    assert len(ran) == 3
    assert Counter(n for each in slices.values() for n in each) == dict.fromkeys(range(48), 2)

    _, inputs, targets = torch.utils.data.default_collate(SAMPLES[:9])
    expected = summed_loss(Decoder(PLANS[plan], 0).eval()(inputs), targets).item()
    assert all(rank.events("totals") for rank in ranks)
    for totals in (event for rank in ranks for event in rank.events("totals")):
        assert totals["rows"] == 9 and totals.get("loss", expected) == pytest.approx(expected)
