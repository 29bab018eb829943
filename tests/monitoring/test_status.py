"""Each kind of stall is caused, and `lightship status` names it."""

import json
import signal

from harness import BINARY, Process
from watching import await_commit, direct, eventually

TIME = r"[\d.]+ m?s"


def cause(server, pattern):
    return server.await_status(f"^cause: {pattern}")


def test_a_healthy_job_lists_its_replicas_and_has_no_cause(site, lighthouse):
    assert lighthouse.cli("status") == "no jobs\n"
    sidecar = site.serve(
        *["sidecar", "--lighthouse", lighthouse.address, "--node", "gpu-17"],
        *["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"],
    )
    _, b = site.train(sidecar, "ab", max_replicas=2)
    site.start(lighthouse, "c", max_replicas=2)
    site.cue(b, "late always")
    text = lighthouse.await_status(
        r"^job llm: training, at step \d+\n(?s:.*)^loss \d(?s:.*)"
        rf"^b +gpu-17 +contributing +1/1 +\d+ +{TIME} ago .*\nc +\S+ +spare "
    )
    assert "cause" not in text
    eventually(
        lambda: [r["lateness_seconds"] for r in lighthouse.status()["jobs"][0]["replicas"]],
        lambda late: late[1] > late[0] + 0.03,
    )

    site.start(lighthouse, "a", job="other", run_id="7", min_replicas=2)
    lighthouse.await_status(r"^llm +training .*\nother \(run 7\) +stalled .* 1 more replica")
    assert "gpu-17" not in lighthouse.cli("status", "--job", " other ")
    assert 'no job "typo"' in lighthouse.cli("status", "--job", "typo", code=1)
    assert "sidecar" in sidecar.cli("status", "--timeout", "10ms", code=1)


def test_stalls_before_a_quorum(site, lighthouse):
    options = {"min_replicas": 2, "ranks_per_replica": 2}
    first = site.start(lighthouse, "a", rank=0, **options)
    cause(lighthouse, "waiting for the rest of a: a/1")
    second = site.start(lighthouse, "a", "pause connected", rank=1, **options)
    cause(lighthouse, "a is connected, but has not started a step")
    second.resume()
    cause(lighthouse, r"waiting for 1 more replica \(have 1, need 2")
    lighthouse.await_event("wait")
    first.kill()
    second.kill()
    cause(lighthouse, "no replica is connected")


def test_a_rank_that_has_not_reached_a_collective(site, lighthouse):
    ranks = [
        site.start(lighthouse, name, rank=rank, ranks_per_replica=2, min_replicas=2)
        for name in "ac"
        for rank in (0, 1)
    ]
    await_commit(ranks[3])
    site.pause(ranks[3], "computing")
    cause(lighthouse, rf"c/1 has not reached collective 3 \(.+\) for {TIME}$")
    ranks[3].resume()
    lighthouse.await_status("^job llm: training")


def test_stalls_within_and_between_steps(site, lighthouse):
    a, b, c = site.train(lighthouse, "abc")
    site.pause(b, "voting")
    cause(lighthouse, rf"b/0 has not voted on step \d+ for {TIME}$")
    for process in a, b, c:
        site.cue(process, "pause computing")
    b.resume()
    cause(lighthouse, rf"every replica has been computing step \d+ for {TIME}$")
    site.cue(b, "pause between")
    for process in a, b, c:
        process.resume()
    cause(lighthouse, "b/0 has not reached collective 1 ")
    c.signal(signal.SIGSTOP)
    cause(lighthouse, rf"c/0 has been silent for {TIME}, and is dropped after 30 s")
    c.kill()
    cause(lighthouse, "waiting for b to start the next step")
    lighthouse.await_status(r"^c .* lost +0/1")


def test_a_slow_heal_and_then_no_holder(site, lighthouse):
    (a,) = site.train(lighthouse, "a")
    b = site.start(lighthouse, "b", "pause healing")
    cause(lighthouse, rf"b has been healing from a for {TIME}, and has received 4\d\d\d bytes")
    lighthouse.await_status(r"^b .* healing ")
    a.kill()
    b.kill()
    site.start(lighthouse, "c")
    cause(lighthouse, r"no replica has the state of step \d+; waiting up to 30 s")


def test_repeated_aborts(site, lighthouse):
    (a,) = site.train(lighthouse, "a", max_retries=10**6)
    site.cue(a, "veto always")
    cause(lighthouse, r"step \d+ was aborted \d+ times in a row, lastly: a/0 vetoed: the loss is")


def test_a_failed_job(site, lighthouse):
    site.start(lighthouse, "a", "veto always", max_retries=2)
    assert "job llm: failed" in cause(lighthouse, r"the job has failed: .* \(max_retries\)")
    lighthouse.await_event("failure")


def test_a_failing_store_and_a_new_lighthouse(site):
    store = site.folder / "store"
    first = site.lighthouse(store=f"file:{store}")
    a, b, c = site.train(first, "abc")
    store.rename(site.folder / "away")
    site.write("store", "a file in the way")
    c.kill()
    cause(first, "waiting for the store: ")
    first.await_status("^the store is failing")
    first.await_event("store_down")
    store.unlink()
    (site.folder / "away").rename(store)
    first.await_event("store_up", job="llm")
    await_commit(a)

    b.signal(signal.SIGSTOP)
    first.kill()
    second = site.lighthouse(listen=first.address, store=f"file:{store}")
    cause(second, "waiting for the last quorum to report to a new lighthouse")


def test_watch_goes_on_printing(site, lighthouse):
    command = [BINARY, "status", "--watch", "--json", "--job", "llm"]
    watch = site.keep(Process(command, direct() | {"LIGHTSHIP_ADDRESS": lighthouse.address}))
    watch.wait_for_text('"jobs":[]')
    site.start(lighthouse, "a")
    assert json.loads(watch.wait_for_text("STATE_TRAINING"))["jobs"][0]["quorum"] == 1


def test_terminal_escapes_stay_text(site, lighthouse):
    name = "\x1b[2J\x1b]0;title\x07\nx"
    (a,) = site.train(lighthouse, [name], job=name)
    site.pause(a, "computing")
    lighthouse.await_status(r"^\\x1b\[2J\\x1b\]0;title\\x07\\x0ax +\S+ +contributing")
    for command in "status", "events":
        for flags in [], ["--json"]:
            assert lighthouse.cli(command, *flags).replace("\n", "").isprintable()
    assert "\x1b" not in lighthouse.output
    assert lighthouse.status()["jobs"][0]["replicas"][0]["name"] == name
