"""The Helm chart, and the upkeep that docs/kubernetes.md describes."""

import faults
from kubectl import apply_changed, kubectl, node_of, run
from waiting import wait_for

REPLICAS = 3
RELEASE = ("lightship", "deploy/helm/lightship", "--namespace=lightship")


def test_a_job_trains_through_an_upgrade_and_maintenance(cluster, installation, admit):
    cluster.slow_down()
    run("helm", "install", *RELEASE, "--create-namespace")
    kubectl("label", "namespace", "lightship", "pod-security.kubernetes.io/enforce=restricted")
    apply_changed("samples/job", components=["replace-lost-pods"])
    training = admit("fashion-mnist")

    with training.surviving(REPLICAS, replaced=0):
        run("helm", "upgrade", *RELEASE, "--set=image.tag=next")
        installation.await_image("lightship:next")

    # The replacement joins with the token from before the upgrade.
    node = node_of(training.pods("Running")[0])
    victims = len(training.pods_on(node))
    with training.surviving(REPLICAS, replaced=victims, failures=True):
        kubectl("cordon", node)
        installation.operate("cordon", f"--node={node}")
        installation.operate("drain", f"--node={node}", "--wait")
        wait_for("the drained pods to end", lambda: not training.pods_on(node))
        faults.drain(training, node)
    installation.operate("uncordon", f"--node={node}")
    kubectl("uncordon", node)

    # With that component, a dead node's pod is replaced although nobody removes the Node.
    node = node_of(training.pods("Running")[0])
    victims = len(training.pods_on(node))
    with (
        training.surviving(REPLICAS, replaced=victims, orderly=False, failures=True),
        faults.dead(cluster.nodes[node]),
    ):
        training.await_progress(REPLICAS)
