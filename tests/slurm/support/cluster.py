"""A real Slurm: slurmctld on the machine `head`, and slurmd on n1, n2 and so on."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

from machines import NETWORKS, Machine, Switch
from waiting import wait_for

# With proctrack/cgroup, Slurm's signals go to each task's first process. With proctrack/linuxproc
# they go to all processes. The first is set up here only for version 1 of cgroups.
FREEZER = Path("/sys/fs/cgroup/freezer")

CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
MailProg=/bin/true
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SelectType=select/cons_tres
PropagateResourceLimits=NONE
SlurmdParameters=config_overrides

# A dead node is noticed after 300 s by default, and a requeued job waits for 120 s. The timeout
# must outlast a round of pings that waits for a dead node, or Slurm gives up on live ones too.
SlurmdTimeout={node_timeout}
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=2,bf_interval=2,batch_sched_delay=0

# Some sites set these, and each would end the job with its first task.
KillOnBadExit=1
WaitTime=5

PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-{nodes}] CPUs=2
PartitionName=plain Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster(ExitStack):
    def __init__(self, folder, nodes, tracking, node_timeout=60):
        super().__init__()
        self.folder = folder
        self.machines = {}
        self._names = ["head", *(f"n{number + 1}" for number in range(nodes))]
        self._tracking = tracking
        folder.mkdir()
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(tracking=tracking, nodes=nodes, node_timeout=node_timeout)
        )
        plugin = "cgroup/v1" if tracking == "cgroup" else "autodetect"
        (folder / "cgroup.conf").write_text(f"CgroupPlugin={plugin}\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        self._environment = {
            name: os.environ[name] for name in ["PATH", "PYTHONPATH"] if name in os.environ
        } | {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(self):
        self._switch = Switch(self._environment)
        self.callback(self._switch.power_off)
        for name in self._names:
            self._boot(name)
        wait_for(
            lambda: self.run("sinfo", "-h", "-p", "plain", "-o", "%T").split() == ["idle"],
            "the nodes to register",
        )

    def _boot(self, name):
        cgroup = FREEZER / f"lightship-test-{os.getpid()}-{name}"
        if self._tracking == "cgroup":
            cgroup.mkdir()
            self.callback(_remove_cgroups, cgroup)
        machine = self.machines[name] = Machine(name, self._environment)
        self.callback(machine.power_off)
        self._switch.connect(machine, self._names.index(name) + 1)

        # As on Debian and Ubuntu, a machine's own name stands for a loopback address.
        hosts = self.folder / f"{name}.hosts"
        with hosts.open("w") as file:
            print("127.0.0.1 localhost", file=file)
            for number, other in enumerate(self._names, 1):
                address = "127.0.1.1" if other == name else f"{NETWORKS['eth0']}.{number}"
                print(address, other, file=file)
        machine.shell(
            """mount --bind "$1" /etc/hosts
            for private in /run /var/spool; do mount -t tmpfs -o mode=755 none $private; done
            mkdir /run/munge /var/spool/slurmctld /var/spool/slurmd""",
            hosts,
        )
        machine.shell(
            """munged --force --key-file="$1/munge.key" --log-file="$1/$2.munge.log" \\
                --seed-file=/run/munge/seed""",
            self.folder,
            name,
        )
        log = self.folder / f"{name}.log"
        if name == "head":
            machine.start("slurmctld", "-D", log=log)
        elif self._tracking == "cgroup":
            # The node sees its own cgroup as the root of the only hierarchy.
            enter = 'echo $$ >"$1/cgroup.procs" && exec unshare --cgroup sh -ec "$2"'
            mount = f"""mount -t tmpfs none {FREEZER.parent}; mkdir {FREEZER}
                mount -t cgroup -o freezer none {FREEZER}; exec slurmd -D"""
            machine.start("sh", "-c", enter, "sh", cgroup, mount, log=log)
        else:
            machine.start("slurmd", "-D", log=log)

    def run(self, *command, **options):
        return self.machines["head"].run(*command, **options)

    def field(self, job, name):
        """A field of `scontrol show job`."""
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job))[1]

    def kill(self, node):
        """Ends a node as a power cut would, so that its peers hear nothing more of it."""
        self._switch.disconnect(self.machines[node])
        self.machines[node].power_off()


def _remove_cgroups(root):
    for folder, _, _ in os.walk(root, topdown=False):
        os.rmdir(folder)
