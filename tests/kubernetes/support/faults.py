"""What a cluster does to a job."""

import contextlib

from installation import NAMESPACE as CONTROL_NAMESPACE
from kubectl import apply_changed, kubectl, name_of, node_of
from training import NAMESPACE
from waiting import PATIENCE, wait_for


def delete_a_trainer(training, index=0):
    victim = training.pods("Running")[index]
    kubectl("-n", NAMESPACE, "delete", "pod", name_of(victim))


def delete_the_leader(installation):
    leader = name_of(installation.leader())
    kubectl("-n", CONTROL_NAMESPACE, "delete", "pod", leader)
    assert name_of(installation.leader()) != leader
    installation.await_rollout()


def upgrade(installation):
    """Changes the image's tag in a kustomization, as docs/kubernetes.md says."""
    apply_changed("base", images=[{"name": "lightship", "newTag": "next"}])
    installation.await_image("lightship:next")


def drain(training, node):
    flags = ["--ignore-daemonsets", "--delete-emptydir-data", f"--timeout={PATIENCE}s"]
    kubectl("drain", node, *flags)
    assert not training.pods_on(node)


def gather_on_the_leaders_node(cluster, installation, training):
    """Sees to it that a trainer shares the leader's node, and returns that node's name."""
    node = node_of(installation.leader())
    if not training.pods_on(node):
        others = set(cluster.nodes) - {node}
        kubectl("cordon", *others)
        delete_a_trainer(training)
        wait_for(f"a trainer on {node}", lambda: training.pods_on(node))
        kubectl("uncordon", *others)
    return node


@contextlib.contextmanager
def dead(node):
    """The node is silent, and its processes are gone, until it starts again at the end."""
    node.link.plug(False)
    node.stop()
    try:
        yield
    finally:
        node.link.plug(True)
        node.start()


@contextlib.contextmanager
def out_of_service(node):
    """How an administrator tells Kubernetes that a silent node's pods may be replaced."""
    taint = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
    kubectl("taint", "node", node, taint)
    try:
        yield
    finally:
        kubectl("taint", "node", node, f"{taint}-")
