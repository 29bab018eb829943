import pytest

from cluster import Cluster
from fork_server import ForkServer


@pytest.fixture(scope="session")
def fork_server():
    server = ForkServer()
    yield server
    server.close()


@pytest.fixture
def new_cluster(fork_server, new_job, tmp_path):
    return lambda **options: Cluster(fork_server, new_job(), tmp_path, options)


@pytest.fixture
def cluster(new_cluster):
    return new_cluster()
