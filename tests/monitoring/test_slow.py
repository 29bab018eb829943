"""A slow replica, as an operator sees it."""

import re

from watching import eventually


def test_status_events_and_metrics_name_it(site, lighthouse):
    site.start(lighthouse, "a", min_replicas=2)
    site.start(lighthouse, "b", step_time=0.15, min_replicas=2)
    text = lighthouse.await_status(r"^b is slow, and the others wait for \d+% of each step$")
    assert re.search(r"^b .* 1 +[\d.]+ m?s \(slow: [\d.]+x\)$", text, re.M)
    (job,) = lighthouse.status()["jobs"]
    assert job["slow_replicas"] == ["b"]
    assert 0 < job["slow_cost"] < 1
    assert job["replicas"][1]["batch_seconds"] >= 0.15
    assert lighthouse.await_event("slow")["replica"] == "b"
    assert lighthouse.metric('lightship_slowdown_ratio{training_job="llm",run_id="",replica="b"}')
    eventually(lambda: lighthouse.status()["jobs"][0]["goodput"] < 1)

    site.start(lighthouse, "a", job="other")
    lighthouse.await_status(r"^llm +training .* b is slow")
