"""Machines made of Linux namespaces, on networks that reach nothing else. It takes root.

No namespace has a name, and each machine's processes end with its first, which reads a pipe from
this program. So neither stays behind, even after a SIGKILL.
"""

import subprocess
from pathlib import Path

# Each machine has these two interfaces. Host names stand for addresses on the first.
NETWORKS = {"eth0": "10.1.0", "ib0": "10.2.0"}
SPACES = ["--net", "--uts", "--mount", "--pid"]


class Machine:
    """Has its own processes, host name, network and mounts, and sees this machine's files."""

    def __init__(self, name, environment):
        self.name = name
        self._environment = environment
        spaces = ["unshare", *SPACES, "--fork", "--kill-child", "--mount-proc"]
        self._unshare = subprocess.Popen(
            [*spaces, "catatonit", "--", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._unshare.stdout.readline(), "cannot make namespaces"
        parent = self._unshare.pid
        self.pid = int(Path(f"/proc/{parent}/task/{parent}/children").read_text())
        self._daemons = []
        self.shell('hostname "$1"; ip link set lo up', name)

    def _inside(self, command, directory="/"):
        return ["nsenter", f"--target={self.pid}", *SPACES, "env", "-C", directory, *command]

    def run(self, *command, directory="/", variables=None):
        done = subprocess.run(
            self._inside(command, directory),
            env=self._environment | (variables or {}),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, f"{command} on {self.name}: {done.stdout}{done.stderr}"
        return done.stdout

    def shell(self, script, *arguments):
        return self.run("sh", "-ec", script, "sh", *arguments)

    def start(self, *command, log):
        with log.open("a") as file:
            self._daemons.append(
                subprocess.Popen(
                    self._inside(command),
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                )
            )

    def power_off(self):
        """The kernel sends all the machine's processes SIGKILL when its first has ended."""
        if self._unshare.returncode is None:
            self._unshare.communicate()
            for daemon in self._daemons:
                daemon.wait()


class Switch(Machine):
    def __init__(self, environment):
        super().__init__("switch", environment)
        for interface in NETWORKS:
            self.shell('ip link add "$1" up type bridge', interface)

    def connect(self, machine, number):
        for interface, network in NETWORKS.items():
            port = f"{machine.name}-{interface}"
            cable = ["type", "veth", "peer", interface, "netns", str(machine.pid)]
            add = ["ip", "link", "add", port, "up", "master", interface, *cable]
            subprocess.run(["nsenter", f"--target={self.pid}", "--net", *add], check=True)
            machine.shell(
                'ip address add "$2" dev "$1"; ip link set "$1" up',
                interface,
                f"{network}.{number}/24",
            )

    def disconnect(self, machine):
        for interface in NETWORKS:
            self.run("ip", "link", "set", f"{machine.name}-{interface}", "down")
