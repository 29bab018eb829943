"""The frozen programs, which were written against a release, train rightly on today's build."""

import shutil

import pytest

import one_process
from deployment import await_heal
from tree import COMPAT

pytestmark = pytest.mark.parametrize("program", one_process.PROGRAMS)


@pytest.fixture
def lighthouse(today, deployment):
    return deployment.serve(today, "lighthouse", "--store=memory:")


def test_it_trains_through_a_join_and_a_kill(today, deployment, lighthouse, program):
    a = deployment.train(today, program, "a", lighthouse.address)
    a.await_commits()
    b = deployment.train(today, program, "b", lighthouse.address)
    b.await_commits(10)
    assert await_heal(lighthouse, "b") == "a"
    a.kill()
    b.await_commits(10)
    b.kill()
    one_process.check(program, a=a.commits(), b=b.commits())


def test_it_resumes_a_released_checkpoint(today, deployment, lighthouse, program):
    """Each sample is what the program left after 10 steps alone, as replica a."""
    # The PyTorch samples lack the folder's name in .metadata, which only Python 3.13 can unpickle.
    sample = COMPAT / "fixtures/checkpoints-v1" / program.split(".")[0]
    shutil.copytree(sample, deployment.checkpoints(program, "a"))
    a = deployment.train(today, program, "a", lighthouse.address, steps=15).wait()
    assert a.steps() == [11, 12, 13, 14, 15]
    one_process.check(program, a=a.commits())
