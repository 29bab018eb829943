"""A whole cluster on one machine. It must run inside `enclose`, in a new network namespace."""

import os
import shutil

from control_plane import ControlPlane
from kubectl import conditions, get, kubectl
from network import Link, make_switch
from node import Node
from pod_logs import PodLogs
from waiting import wait_for

NODES = 4


class Cluster:
    def __init__(self, folder, images):
        self.folder = folder
        self.nodes = {}
        self.logs = PodLogs(folder, folder / "pods")
        self._images = images
        self._control_plane = ControlPlane(folder / "control-plane")

    def start(self):
        kubeconfig = self._control_plane.kubeconfig
        os.environ["KUBECONFIG"] = str(kubeconfig)
        os.environ["KUBECACHEDIR"] = str(self.folder / "control-plane/cache")
        make_switch()
        self._control_plane.start()
        for index in range(NODES):
            name = f"node-{index}"
            link = Link(name, index, NODES)
            self.nodes[name] = Node(link, self.folder / name, self._images, kubeconfig)
            self.nodes[name].start()
        self.await_nodes()

    def await_nodes(self):
        def usable(node):
            return "Ready" in conditions(node) and not node["spec"].get("taints")

        wait_for("the nodes", lambda: sum(map(usable, get("nodes")["items"])) == NODES)

    def slow_down(self, megabits=20):
        """On slow links a sample lasts long enough to meet every fault, and needs little CPU."""
        for node in self.nodes.values():
            node.limit(megabits)

    def speed_up(self):
        for node in self.nodes.values():
            node.limit(None)

    def reset(self):
        self.speed_up()
        kubectl("uncordon", *self.nodes)
        # A namespace that still has a running Job can take minutes to go.
        kubectl("delete", "jobs", "--all", "--all-namespaces", "--cascade=foreground")
        kubectl("delete", "namespaces", "training", "lightship", "--ignore-not-found")
        ours = "--selector=app.kubernetes.io/name=lightship"
        kubectl("delete", "priorityclasses", ours)
        kubectl("delete", "persistentvolumes", "--all")

    def stop(self):
        """Leaves the logs."""
        for node in self.nodes.values():
            node.stop()
            shutil.rmtree(node.folder / "lib")
        self._control_plane.stop()
        self.logs.stop()
