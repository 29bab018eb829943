"""Each kind of event is caused, and `lightship events` and the log have it."""

import json
import re
import signal

from harness import BINARY, Process
from watching import await_commit, direct, eventually, fetch


def test_joins_losses_aborts_heals_and_drains(site, lighthouse):
    size = 1 << 20
    a, b = site.train(lighthouse, "ab", size=size, audit_every=0)
    b.kill()
    loss = lighthouse.await_event("lost", replica="b")
    abort = lighthouse.await_event("abort", cause="lost")
    assert loss["text"] == "b/0 died or left"
    assert loss["cost_seconds"] == abort["cost_seconds"]

    c = site.start(lighthouse, "c", size=size, audit_every=0)
    assert "cost_seconds" in lighthouse.await_event("join", replica="c")
    heal = lighthouse.await_event("heal", replica="c")["heal"]
    assert 4 * size <= int(heal["bytes"]) < 4 * size + 1000
    assert heal["donor"] == "a"
    assert re.search(
        r"heal +llm: c was healed to step \d+ from a at 127\.0\.0\.1:\d+: "
        r"4\.19 MB of 4\.19 MB in [\d.]+ m?s, [\d.]+ .B/s \[cost [\d.e-]+ m?s\]$",
        lighthouse.cli("events"),
        re.M,
    )

    site.cue(a, "veto")
    assert "a/0 vetoed: the loss is NaN" in lighthouse.await_event("abort", cause="veto")["text"]
    lighthouse.cli("drain", "--job", "llm", "--replica", "c")
    c.wait_for("left", outcome="drained")
    assert "cost_seconds" in lighthouse.await_event("drain", replica="c")
    site.start(lighthouse, "d", min_replicas=5)
    assert "min_replicas" in lighthouse.await_event("refusal", replica="d")["text"]
    site.cue(a, "finish")
    lighthouse.await_event("finish")
    lighthouse.await_status("^job llm: finished")
    assert [event["kind"] for event in lighthouse.history("--limit", 1)] == ["KIND_FINISH"]


def test_a_straggler_costs_its_timeout(site, lighthouse):
    _, b = site.train(lighthouse, "ab", straggler_timeout=3)
    site.pause(b, "computing")
    assert lighthouse.await_event("abort", cause="straggler")["cost_seconds"] > 2.5
    lighthouse.await_status(r"^b .* lost +1/1")


def test_divergence_and_holding_back(site, lighthouse):
    _, b, c = site.train(lighthouse, "abc", audit_every=5)
    site.cue(b, "diverge")
    assert "weights" in lighthouse.await_event("divergence", replica="b")["text"]
    lighthouse.await_event("abort", cause="audit")
    site.cue(c, "veto always")
    lighthouse.await_event("hold_back", replica="c")


def test_a_rollback(site, lighthouse):
    (a,) = site.train(lighthouse, "a", restart_grace=1.5)
    a.kill()
    site.start(lighthouse, "b", restart_grace=1.5)
    rollback = lighthouse.await_event("rollback")
    assert "goes on from step 0" in rollback["text"]
    assert rollback["cost_seconds"] > 0
    assert lighthouse.metric("lightship_rollbacks_total") == 1


def test_watch_follows_a_failover(site):
    store = f"file:{site.folder}/store"
    leader = site.lighthouse(store=store)
    standby = site.lighthouse(store=store)
    standby.wait_for_text("standing by")
    both = f"{standby.address},{leader.address}"
    watch = site.keep(Process([BINARY, "events", "--watch", "--address", both], direct()))
    (a,) = site.train(leader, "a", address=both)
    standby.await_status("^job llm: training")
    view = json.loads(fetch(standby.url + "api/view")[1])
    assert view["status"]["redirect"]["address"] == leader.address
    watch.wait_for_text("a asks to join")

    leader.kill()
    assert standby.await_event("failover", job="llm")["cost_seconds"] >= 2  # The lease.
    standby.await_event("election")
    watch.wait_for_text("a new leader has taken the job over")
    a.kill()
    watch.wait_for_text("a/0 died")
    assert watch.output.count("a asks to join") == 1


def test_the_log_can_be_json_and_is_quiet_while_all_is_well(site):
    lighthouse = site.lighthouse("--log-format", " JSON")
    odd = 'b"\\\nc'
    a, b = site.train(lighthouse, ["a", odd])
    lighthouse.await_event("heal")
    eventually(lambda: lighthouse.output.count('"event":') == len(lighthouse.history()))
    quiet = lighthouse.output
    steps = len(a.events("committed"))
    eventually(lambda: len(a.events("committed")) > steps + 30)
    assert lighthouse.output == quiet

    b.kill()
    await_commit(a)
    lighthouse.wait_for_text('"abort"')
    lighthouse.signal(signal.SIGTERM)
    lines = lighthouse.wait().output.splitlines()
    entries = [json.loads(line) for line in lines if not line.startswith("listening on")]
    wanted = {"level": "warning", "event": "lost", "job": "llm", "replica": odd}
    assert any(wanted.items() <= entry.items() for entry in entries)
    assert all(entry["time"] and entry["message"] for entry in entries)
