"""The upgrade of docs/operations.md, from a build of the release to today's.

`scripts/acceptance upgrade` builds the release, and names its folder in COMPAT_RELEASE.
"""

import os
import shutil
from pathlib import Path

import pytest

import one_process
from deployment import await_heal
from harness import wait_until
from tree import Tree
from watching import fetch

pytestmark = pytest.mark.parametrize("program", one_process.PROGRAMS)


@pytest.fixture(scope="session")
def release():
    source = Path(os.environ["COMPAT_RELEASE"])
    return Tree(source, source / "build")


def await_commits(*trainers):
    for trainer in trainers:
        trainer.await_commits(10)


def await_ranks(sidecar, count):
    line = f"\nlightship_sidecar_ranks {count}\n"
    wait_until(lambda: line in fetch(f"{sidecar.url}/metrics")[1], "the sidecar's ranks")


def assert_unbroken(program, **trainers):
    """Ends the trainers, each of which must have taken its steps once, in order and rightly."""
    for trainer in trainers.values():
        trainer.kill()
    for name, trainer in trainers.items():
        steps = trainer.steps()
        assert steps == list(range(steps[0], steps[-1] + 1)), f"{name} skipped or repeated a step"
    one_process.check(program, **{name: trainer.commits() for name, trainer in trainers.items()})


def assert_undisturbed(lighthouse):
    for kind in ("rollback", "divergence", "lost", "refusal"):
        assert lighthouse.history(kind) == []


def test_a_job_trains_on_while_everything_is_replaced(release, today, deployment, program):
    store = f"--store=file:{deployment.folder}/store"
    leader = deployment.serve(release, "lighthouse", store)
    leader.wait_for_text("leading")
    standby = deployment.serve(release, "lighthouse", store)
    standby.wait_for_text("standing by")
    lighthouses = f"{leader.address},{standby.address}"
    sidecar = deployment.serve(release, "sidecar", "--lighthouse", lighthouses)
    # a knows only the sidecar, so it commits nothing unless each sidecar in turn carries it.
    a = deployment.train(release, program, "a", sidecar.address)
    await_commits(a)
    b = deployment.train(release, program, "b", lighthouses)
    await_commits(a, b)

    # 1. Restart the standby with the new program.
    standby.stop()
    standby = deployment.serve(today, "lighthouse", store, listen=standby.address)
    standby.wait_for_text("standing by")
    await_commits(a, b)

    # 2. Send the leader SIGTERM.
    assert_undisturbed(leader)
    leader.stop()
    standby.wait_for_text("leading")
    leader, standby = standby, deployment.serve(today, "lighthouse", store, listen=leader.address)
    standby.wait_for_text("standing by")
    await_commits(a, b)
    assert leader.history("failover"), "the new leader did not take the job over from the store"

    # 3. Restart the sidecar.
    sidecar.stop()
    sidecar = deployment.serve(
        today, "sidecar", "--lighthouse", lighthouses, listen=sidecar.address
    )
    await_ranks(sidecar, 1)
    await_commits(a, b)
    assert_undisturbed(leader)

    # A released trainer heals one of today's, which then carries the job alone and heals another.
    c = deployment.train(today, program, "c", sidecar.address)
    await_commits(c, a, b)
    assert await_heal(leader, "c") in ("a", "b")
    a.drain()
    b.drain()
    await_commits(c)
    d = deployment.train(release, program, "d", sidecar.address)
    await_commits(d, c)
    assert await_heal(leader, "d") == "c"
    assert_undisturbed(leader)
    c.kill()
    await_commits(d)
    assert_unbroken(program, a=a, b=b, c=c, d=d)


def test_a_lone_lighthouse_is_replaced_after_a_crash(release, today, deployment, program):
    store = f"--store=file:{deployment.folder}/store"
    old = deployment.serve(release, "lighthouse", store)
    a = deployment.train(release, program, "a", old.address)
    await_commits(a)
    b = deployment.train(release, program, "b", old.address)
    await_commits(a, b)
    old.kill()
    new = deployment.serve(today, "lighthouse", store, listen=old.address)
    new.wait_for_text("leading")
    await_commits(a, b)
    assert new.history("failover"), "the new leader did not take the job over from the store"
    assert_undisturbed(new)
    assert_unbroken(program, a=a, b=b)


def test_todays_trainers_work_with_the_released_servers(release, today, deployment, program):
    lighthouse = deployment.serve(release, "lighthouse", "--store=memory:")
    sidecar = deployment.serve(release, "sidecar", "--lighthouse", lighthouse.address)
    a = deployment.train(today, program, "a", lighthouse.address)
    await_commits(a)
    b = deployment.train(today, program, "b", sidecar.address)
    await_commits(b, a)
    assert await_heal(lighthouse, "b") == "a"
    assert_undisturbed(lighthouse)
    a.kill()
    await_commits(b)
    assert_unbroken(program, a=a, b=b)


def test_todays_trainers_resume_the_releases_checkpoint(release, today, deployment, program):
    """The released job dies whole, and today's lighthouse finds its record in the store."""
    store = f"--store=file:{deployment.folder}/store"
    old = deployment.serve(release, "lighthouse", store)
    before = deployment.train(release, program, "a", old.address, restart_grace=1)
    before.await_commits(25)
    before.kill()
    old.stop()

    new = deployment.serve(today, "lighthouse", store)
    shutil.copytree(deployment.checkpoints(program, "a"), deployment.checkpoints(program, "b"))
    last = before.steps()[-1] + 15
    after = deployment.train(today, program, "b", new.address, last, restart_grace=1).wait()
    saved = after.steps()[0] - 1
    assert saved >= 20 and saved % 10 == 0
    assert after.steps() == list(range(saved + 1, last + 1))
    one_process.check(program, a=before.commits()[:saved], b=after.commits())
