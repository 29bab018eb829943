import pytest

from harness import Job, Lighthouse


@pytest.fixture(scope="session")
def lighthouse():
    """Shared by the tests. One that is to be killed needs a Lighthouse of its own."""
    process = Lighthouse()
    yield process
    process.close()


@pytest.fixture
def new_job(lighthouse):
    """Makes jobs, whose trainers end with the test. A failed test shows their output."""
    jobs = []

    def make(address=lighthouse.address):
        jobs.append(Job(address))
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()


@pytest.fixture
def job(new_job):
    return new_job()


@pytest.fixture
def manager(job):
    """The only replica of a job, in this process."""
    return job.manager(max_replicas=1)
