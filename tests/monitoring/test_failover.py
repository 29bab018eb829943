"""What operators have asked for, and what they could see, is still there under a new leader."""

import json
import signal
import subprocess

import pytest

from harness import BINARY, PATIENCE, Process
from watching import await_commit, direct, eventually, fetch

ODD_NODE = 'Rack "7" ü'


@pytest.fixture
def pair(site):
    """A leader, its standby, and the addresses of both."""
    store = f"file:{site.folder}/store"
    leader = site.lighthouse(store=store)
    standby = site.lighthouse(store=store)
    standby.wait_for_text("standing by")
    return leader, standby, f"{leader.address},{standby.address}"


def test_a_cordon_lasts_through_a_failover(site, pair):
    leader, standby, both = pair
    a, b = site.train(leader, "ab", address=both, node=ODD_NODE)
    said = standby.cli("cordon", "--node", ODD_NODE.lower())
    assert "is cordoned" in said
    assert 'replica "b" of job "llm" has a rank there' in said
    leader.kill()
    standby.wait_for_text("leading")

    c = site.start(standby, "c", node=ODD_NODE)
    c.wait_for_text("is cordoned")
    d = site.start(standby, "d", node="other")
    d.wait_for("committed", members=3)
    status = standby.await_status(r"^c .* waiting, cordoned ")
    assert status.startswith(f"cordoned nodes: {ODD_NODE.lower()}\n")
    assert "contributing, cordoned" in status
    assert standby.metric("lightship_cordoned_nodes") == 1
    assert not c.events("committed")
    assert "cordoned already" in standby.cli("cordon", "--node", ODD_NODE)

    assert "is uncordoned" in standby.cli("uncordon", "--node", ODD_NODE)
    for process in a, b, c, d:
        process.wait_for("committed", members=4)
    assert standby.await_event("cordon")["text"] == f"the node {ODD_NODE} was uncordoned"
    assert "was not cordoned" in standby.cli("uncordon", "--node", ODD_NODE)
    assert "node name" in standby.cli("cordon", "--node", " ", code=1)


def test_a_cordon_needs_the_operator_token(site):
    token = site.write("operator", "let-me-in")
    lighthouse = site.lighthouse("--operator-token-file", token)
    for command in "cordon", "uncordon":
        assert "operator token" in lighthouse.cli(command, "--node", "n", code=1)
        assert f"is {command}ed" in lighthouse.cli(command, "--node", "n", "--token-file", token)


def test_a_drain_lasts_through_a_failover(site, pair):
    leader, standby, both = pair
    a, b = site.train(leader, "ab", address=both)
    site.pause(a, "computing")
    leader.cli("drain", "--job", "llm", "--replica", "b")
    leader.kill()
    standby.await_status(r"^b .*draining")
    a.resume()
    b.wait_for("left", outcome="drained")
    await_commit(a)


def test_a_rank_keeps_its_node_when_it_goes_round_its_sidecar(site, lighthouse):
    sidecar = site.serve(
        "sidecar", "--lighthouse", lighthouse.address, "--listen", "127.0.0.1:0", "--node", "gpu-7"
    )
    addresses = f"{sidecar.address},{lighthouse.address}"
    (a,) = site.train(sidecar, "a", address=addresses, node="chosen")
    b = site.start(sidecar, "b", address=addresses)
    b.wait_for("committed")
    sidecar.kill()
    await_commit(b)
    await_commit(b)

    for command in "drain", "evict", "cordon":
        words = [BINARY, command, "--node", "gpu7", "--address", lighthouse.address]
        done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, check=True)
        assert 'no replica has a rank on node "gpu7"' in done.stdout
        assert "such as chosen, gpu-7." in done.stderr
    assert 'replica "a"' not in lighthouse.cli("drain", "--node", "gpu-7")
    b.wait_for("left", outcome="drained")
    await_commit(a)


def test_events_and_their_costs_last_through_a_failover(site, pair):
    leader, standby, both = pair
    a, b = site.train(leader, "ab", address=both)
    b.kill()
    leader.await_event("abort")
    # The monitor hands a cost back with its next snapshot, and the writes for a join then carry it.
    snapshots = "lightship_monitor_snapshots_total"
    first = leader.metric(snapshots)
    eventually(lambda: leader.metric(snapshots) >= first + 3)
    site.start(leader, "c", address=both).wait_for("committed")
    loss = leader.await_event("lost")
    watch = site.keep(Process([BINARY, "events", "--watch", "--address", both], direct()))
    watch.wait_for_text("c asks to join")

    leader.kill()
    standby.await_event("failover")
    again = standby.await_event("lost")
    assert "cost_seconds" in again
    assert {**again, "id": "", "time": ""} == {**loss, "id": "", "time": ""}
    times = [event["time"] for event in standby.history()]
    assert times == sorted(times)
    assert standby.metric("lightship_replica_losses_total") == 0
    watch.wait_for_text("a new leader has taken the job over")
    assert watch.output.count("llm: b/0 died or left [") == 1
    await_commit(a)


def test_a_stopping_leader_stays_to_point_to_its_successor(site, pair):
    leader, standby, _ = pair
    (a,) = site.train(leader, "a")
    leader.signal(signal.SIGTERM)

    def successor():
        status = json.loads(fetch(leader.url + "api/view")[1])["status"]
        return status.get("redirect", {}).get("address")

    assert eventually(successor) == standby.address
    leader.wait()
    await_commit(a)
