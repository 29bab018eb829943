"""The README's commands, and what a cluster does to the job while they wait for it."""

import re
import subprocess

import pytest

import faults
import readme
from kubectl import ROOT, kubectl, node_of
from training import Training
from waiting import wait_for

REPLICAS = 3


@pytest.fixture
def shell(cluster, tmp_path):
    """Starts a script, and returns the process and the file with its output."""
    started = []

    def start(script):
        output = tmp_path / "output"
        with output.open("w") as file:
            command = ["bash", "-euo", "pipefail", "-c", script]
            started.append(subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file))
        return started[-1], output

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_the_sample_trains_through_all_that_a_cluster_does(cluster, installation, shell):
    training = Training("fashion-mnist", installation, cluster.logs)
    cluster.slow_down()
    commands, output = shell(readme.commands())

    def started():
        assert commands.poll() is None, output.read_text()
        return len(training.pods("Running")) == REPLICAS

    wait_for("the trainers' pods", started)

    with training.surviving(REPLICAS, replaced=1):
        faults.delete_a_trainer(training)

    with training.surviving(REPLICAS, replaced=0):
        faults.delete_the_leader(installation)

    with training.surviving(REPLICAS, replaced=0):
        faults.upgrade(installation)

    node = faults.gather_on_the_leaders_node(cluster, installation, training)
    with training.surviving(REPLICAS, replaced=len(training.pods_on(node))):
        faults.drain(training, node)
    assert node_of(installation.leader()) != node
    kubectl("uncordon", node)

    node = faults.gather_on_the_leaders_node(cluster, installation, training)
    victims = len(training.pods_on(node))
    with (
        training.surviving(REPLICAS, replaced=victims, orderly=False),
        faults.dead(cluster.nodes[node]),
    ):
        if victims == 1:  # Two are the sample's min_replicas.
            training.await_progress(REPLICAS - 1)
        with faults.out_of_service(node):
            training.await_progress(REPLICAS)

    assert commands.poll() is None, output.read_text()
    cluster.speed_up()
    assert training.arguments() == [f"--steps={training.await_completion()}"]
    training.assert_no_step_undone()
    assert commands.wait(timeout=60) == 0, output.read_text()
    results = re.findall(r"test accuracy ([\d.]+)%, weight hash (\w+)", output.read_text())
    assert len(results) == REPLICAS and len(set(results)) == 1, output.read_text()
    assert float(results[0][0]) > 87
    print(output.read_text(), training.events())
