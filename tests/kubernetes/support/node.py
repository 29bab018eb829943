"""A node: containerd, a kubelet and kube-proxy, in namespaces and cgroups of their own."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from network import HOST, PODS

SUPPORT = Path(__file__).parent
# Each node offers this many, whatever the machine has, so that pods spread alike everywhere.
CPUS = 2

CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/pause:local"
# Lowering a score needs CAP_SYS_RESOURCE, which root lacks on some machines.
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "/var/lib/networks"}
"""


class Node:
    def __init__(self, link, folder, images, kubeconfig):
        self.name = link.name
        self.link = link
        self.folder = folder
        self._process = None
        self._share(images, folder / "lib/containerd")
        (folder / "containerd.toml").write_text(CONTAINERD)
        (folder / "lib/networks").mkdir()
        self.limit(None)
        for name, content in self._configuration(kubeconfig).items():
            (folder / name).write_text(json.dumps(content))

    def start(self):
        command = [SUPPORT / "enclose", self.name, SUPPORT / "boot-node", self.folder]
        self._process = subprocess.Popen(self.link.inside(*command), stdin=subprocess.DEVNULL)

    def stop(self):
        """Kills all of its processes at once."""
        if self._process:
            self._process.terminate()
            self._process.wait()

    def limit(self, megabits):
        """Limits what each pod receives in a second, also from its own node. None lifts that."""
        addresses = {
            "type": "host-local",
            "subnet": self.link.pods,
            "routes": [{"dst": "0.0.0.0/0"}],
        }
        plugins = [{"type": "ptp", "ipam": addresses}]
        if megabits:
            rate = {"ingressRate": megabits * 10**6, "ingressBurst": 8 * 2**16}
            plugins.append({"type": "bandwidth", **rate})
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": plugins}
        draft = self.folder / "pods.conflist"
        draft.write_text(json.dumps(network))
        # containerd reads its folder again after a write there, but not after a move into it.
        final = draft.replace(self.folder / "lib/networks/pods.conflist")
        with final.open("a") as file:
            file.write("\n")
        self.link.limit(megabits)

    @staticmethod
    def _share(images, root):
        """Gives the node the unpacked images. Only containerd's databases ever change."""
        root.parent.mkdir(parents=True)
        subprocess.run(["cp", "--archive", "--link", images, root], check=True)
        for database in root.glob("*/*.db"):
            database.unlink()
            shutil.copy(images / database.relative_to(root), database)

    def _configuration(self, kubeconfig):
        return {
            "kubelet.json": {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
                "authorization": {"mode": "AlwaysAllow"},
                "clusterDNS": [HOST],
                "clusterDomain": "cluster.local",
                "resolvConf": "",
                "volumePluginDir": "/var/lib/volume-plugins",
                "systemReserved": {"cpu": str(max(os.cpu_count() - CPUS, 0))},
                "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
                "failSwapOn": False,
                # The disk is the machine's, so its state is no reason to evict or to remove.
                "evictionHard": {"memory.available": "100Mi"},
                "imageGCHighThresholdPercent": 100,
                "localStorageCapacityIsolation": False,
            },
            "kube-proxy.json": {
                "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
                "kind": "KubeProxyConfiguration",
                "clientConnection": {"kubeconfig": str(kubeconfig)},
                "clusterCIDR": PODS,
                "mode": "iptables",
                "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
                # The size of the table of connections is a setting of the whole machine.
                "conntrack": {"maxPerCore": 0},
            },
        }
