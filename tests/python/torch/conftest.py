import importlib.util

import pytest

from cluster import Cluster
from fork_server import ForkServer


@pytest.fixture(scope="session")
def fork_server():
    server = ForkServer()
    yield server
    server.close()


@pytest.fixture(scope="session")
def framework_server():
    """Has imported the frameworks too. A file that needs it overrides `fork_server` with it."""
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("only the environment for development has the frameworks")
    adapters = ["lightship.lightning", "lightship.transformers"]
    server = ForkServer(modules=[*adapters, "transformers.models.gpt2.modeling_gpt2"])
    yield server
    server.close()


@pytest.fixture
def new_cluster(fork_server, new_job, tmp_path):
    return lambda **options: Cluster(fork_server, new_job(), tmp_path, options)


@pytest.fixture
def cluster(new_cluster):
    return new_cluster()
