"""The sample whose two replicas each span two pods."""

import json

import faults
from kubectl import apply_changed, node_of

REPLICAS = 2
# The sample leaves the scheduler free to put both pods of a replica on one node.
SPREAD = {
    "op": "add",
    "path": "/spec/template/spec/topologySpreadConstraints",
    "value": [
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": {"job-name": "sharded"}},
        }
    ],
}


def test_a_replica_outlasts_one_of_its_pods(cluster, installation, admit):
    cluster.slow_down(megabits=2)
    installation.install()
    spread = {"target": {"kind": "Job"}, "patch": json.dumps([SPREAD])}
    apply_changed("samples/multi-node", patches=[spread])
    training = admit("sharded")
    training.await_progress(REPLICAS)
    nodes = [node_of(pod) for pod in training.pods()]
    assert nodes[0] != nodes[1] or nodes[2] != nodes[3], "no replica spans nodes"

    # The other pod of that replica stays, and waits for the replacement.
    with training.surviving(REPLICAS, replaced=1):
        faults.delete_a_trainer(training)

    with training.surviving(REPLICAS, replaced=0):
        faults.delete_the_leader(installation)

    # The first fault took a pod with a replica's first rank, and this takes one with a second.
    with training.surviving(REPLICAS, replaced=1):
        faults.delete_a_trainer(training, index=3)

    cluster.speed_up()
    assert training.arguments() == [str(training.await_completion())]
    training.assert_no_step_undone()
