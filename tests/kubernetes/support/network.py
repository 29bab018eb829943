"""The cluster's network: a switch in this process's namespace, and a namespace for each node."""

import json
import subprocess

# The control plane and the tests are at this address.
HOST = "10.200.0.1"
PODS = "10.244.0.0/16"
SERVICES = "10.96.0.0/16"
API_SERVICE = "10.96.0.1"


def _run(command):
    subprocess.run(command.split(), check=True)


def make_switch():
    routes = subprocess.check_output(["ip", "route"])
    assert not routes, "this needs an empty network namespace; run scripts/acceptance kubernetes"
    _run("ip link set lo up")
    _run("ip link add switch up type bridge")
    _run(f"ip address add {HOST}/24 dev switch")


class Link:
    """Node number `index` of `count`, plugged into the switch, with routes to all pods."""

    def __init__(self, name, index, count):
        self.name = name
        self.address, self.pods = self._addresses(index)
        _run(f"ip netns add {name}")
        _run(f"ip link add {name} master switch up type veth peer eth0 netns {name}")
        _run(f"ip route add {self.pods} via {self.address}")
        for command in ("link set lo up", "link set eth0 up"):
            _run(f"ip -n {name} {command}")
        _run(f"ip -n {name} address add {self.address}/24 dev eth0")
        _run(f"ip -n {name} route add default via {HOST}")
        for other in set(range(count)) - {index}:
            address, pods = self._addresses(other)
            _run(f"ip -n {name} route add {pods} via {address}")

    @staticmethod
    def _addresses(index):
        return f"10.200.0.{index + 10}", f"10.244.{index}.0/24"

    def inside(self, *command):
        return ["nsenter", f"--net=/run/netns/{self.name}", *command]

    def plug(self, plugged):
        """An unplugged node is silent: its peers get neither an answer nor a refusal."""
        _run(f"ip link set {self.name} {'master switch' if plugged else 'nomaster'}")

    def limit(self, megabits):
        """Limits what each of the node's present pods receives in a second. None lifts that."""
        queue = f"tbf rate {megabits}mbit burst 64kb latency 50ms" if megabits else "pfifo"
        links = subprocess.check_output(["ip", "-n", self.name, "-json", "link"])
        for name in (link["ifname"] for link in json.loads(links)):
            if name.startswith("veth"):
                # A pod may have gone meanwhile.
                subprocess.run(f"tc -n {self.name} qdisc replace dev {name} root {queue}".split())
