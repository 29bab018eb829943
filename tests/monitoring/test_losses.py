"""What an operator is told of a job that has failed, or whose state is at risk."""

import re

from watching import await_commit, eventually


def test_status_names_a_damaged_record_after_a_restart(site):
    store = site.folder / "store"
    first = site.lighthouse(store=f"file:{store}")
    (a,) = site.train(first, "a")
    first.kill()
    (record,) = store.glob("job-*")
    whole = record.read_bytes()
    record.write_bytes(whole[:70])
    second = site.lighthouse(listen=first.address, store=f"file:{store}")
    second.await_status(rf"^llm +stalled .*{record.stem}.*damaged.*Restore or remove it")
    assert second.status("--job", "llm")["jobs"][0]["goodput"] == 0
    assert second.metric("lightship_stalled") == 1

    record.write_bytes(whole)
    await_commit(a)
    second.await_status("^job llm: training")


def test_the_goodput_of_a_failed_job_falls(site, lighthouse):
    (a,) = site.train(lighthouse, "a", max_retries=2)
    site.cue(a, "veto always")
    text = lighthouse.await_status("^job llm: failed")
    assert re.search(r"goodput \d\d?\.\d%", text)
    before = lighthouse.status()["jobs"][0]["goodput"]
    eventually(lambda: lighthouse.status()["jobs"][0]["goodput"] < before)
