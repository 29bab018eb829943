import os
import shutil
from pathlib import Path

import pytest

from cluster import Cluster
from installation import Installation
from kubectl import kubectl
from training import NAMESPACE, Training


@pytest.fixture(scope="session")
def running_cluster():
    folder = Path(os.environ["KUBERNETES_FOLDER"])
    shutil.rmtree(folder / "cluster", ignore_errors=True)
    (folder / "cluster").mkdir()
    cluster = Cluster(folder / "cluster", images=folder / "containerd")
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def cluster(running_cluster):
    """A cluster with nothing of Lightship's in it."""
    yield running_cluster
    print(kubectl("get", "pods,jobs", "--all-namespaces", "--output=wide"))
    print(kubectl("get", "events", "--all-namespaces", "--field-selector=type=Warning"))
    running_cluster.reset()


@pytest.fixture
def installation(cluster):
    return Installation()


@pytest.fixture
def admit(cluster, installation):
    """Gives a token to a sample's Job that has been applied, and returns its Training."""

    def admit(job):
        installation.await_rollout()
        installation.give_token(NAMESPACE, job)
        return Training(job, installation, cluster.logs)

    return admit
