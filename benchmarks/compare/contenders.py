"""The systems that are compared, each behind the same few calls and used as its docs say."""

import contextlib
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
import torchft
from torch import nn
from torch._C._distributed_c10d import GradBucket, TCPStore
from torchft.checkpointing.pg_transport import PGTransport

import lightship
from compare.processes import BINARIES, PATIENCE, Program, Server, free_address, serving
from compare.tasks import Task
from lightship.torch import Replica


class ReplicaConfig(NamedTuple):
    """The settings with which one replica joins a job."""

    address: str
    number: int
    min_replicas: int
    replicas: int = 1  # Those that the data is divided among, if the system does not deal it.


class State(NamedTuple):
    """What a heal carries."""

    save: Callable[[], object]
    load: Callable[[Any], None]


class Model(NamedTuple):
    """State, and the two halves of a step that changes it."""

    tensors: dict[str, torch.Tensor]
    frozen: set[str]
    gradient: torch.Tensor
    compute: Callable[[torch.Tensor], None]  # Fills the gradient.
    update: Callable[[torch.Tensor], None]  # Applies it, once it has been reduced.


class Attempt(NamedTuple):
    """One turn of a training loop."""

    step: int  # Steps committed by its end.
    committed: bool
    contributors: int
    computed: int  # Batches.
    contributed: int
    loss: float = 0  # The mean over those batches.


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def lighthouse(
        self, min_replicas: int, host: str = ...
    ) -> contextlib.AbstractContextManager[Server]: ...

    def train(self, config: ReplicaConfig, task: Task) -> Iterator[Attempt]:
        """Trains without end."""

    def idle(
        self, config: ReplicaConfig, state: State, reduced: torch.Tensor | None = None
    ) -> Iterator[bool]:
        """Takes steps that compute nothing. Yields False once set up, and then each verdict."""

    def updating(
        self, config: ReplicaConfig, model: Model
    ) -> contextlib.AbstractContextManager[Iterator[Attempt]]:
        """Sets a replica up, and gives its steps, which have no end."""


@contextlib.contextmanager
def file_store() -> Iterator[str]:
    # Beside the build, because /tmp may be in memory, where a flush costs nothing.
    with tempfile.TemporaryDirectory(dir=BINARIES.parent) as folder:
        yield f"file:{folder}"


def lighthouse_at(address: str, store: str) -> contextlib.AbstractContextManager[Server]:
    flags = ["--listen", address, "--store", store]
    if not address.startswith("127.0.0.1:"):
        flags.append("--insecure")  # Only the benchmark's own hosts can reach it.
    return serving(BINARIES / "lightship", "lighthouse", *flags)


@dataclass(frozen=True)
class Lightship:
    name: str
    options: dict[str, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def lighthouse(self, min_replicas: int, host: str = "127.0.0.1") -> Iterator[Server]:
        with file_store() as store, lighthouse_at(f"{host}:0", store) as server:
            yield server

    def options_for(self, config: ReplicaConfig) -> dict[str, Any]:
        return dict(
            self.options,
            address=config.address,
            replica=f"r{config.number}",
            min_replicas=config.min_replicas,
        )

    def train(self, config: ReplicaConfig, task: Task) -> Iterator[Attempt]:
        replica = Replica(
            task.model, task.optimizer, state=task.ballast, **self.options_for(config)
        )
        for _ in replica.steps():
            task.optimizer.zero_grad()
            losses = [task.compute(task.model, index) for index in replica.batches()]
            if committed := replica.commit():
                task.optimizer.step()
            contributed = int(committed and replica.contributing)
            loss = sum(losses) / max(1, len(losses))
            yield Attempt(
                replica.step, committed, replica.num_participants, len(losses), contributed, loss
            )

    def idle(
        self, config: ReplicaConfig, state: State, reduced: torch.Tensor | None = None
    ) -> Iterator[bool]:
        manager = lightship.Manager(**self.options_for(config))
        manager.register_state("state", save=state.save, load=state.load)
        yield False
        for _ in manager.steps():
            if reduced is not None:
                manager.allreduce(reduced).wait()
            yield manager.should_commit()

    @contextlib.contextmanager
    def updating(self, config: ReplicaConfig, model: Model) -> Iterator[Iterator[Attempt]]:
        def attempts() -> Iterator[Attempt]:
            for _ in manager.steps():
                model.gradient.zero_()
                if batches := manager.batches():
                    model.compute(model.gradient)
                manager.allreduce(model.gradient).wait()
                if committed := manager.should_commit():
                    model.update(model.gradient)
                contributed = int(committed and manager.contributing)
                yield Attempt(
                    manager.step, committed, manager.num_participants, len(batches), contributed
                )

        with lightship.Manager(**self.options_for(config)) as manager:
            for name, tensor in model.tensors.items():
                manager.register_state(name, tensor, frozen=name in model.frozen)
            yield attempts()


class _SurvivingDdp(torchft.DistributedDataParallel):  # type: ignore[misc]
    """Replaces torchft 0.2.0's hook, which fails an assertion in a survivor when a peer dies."""

    @staticmethod
    def _comm_hook(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        state.allreduce(bucket.buffer()).wait()
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done


@dataclass(frozen=True)
class Torchft:
    name: str
    flags: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    collective_timeout: timedelta | None = None  # By default it is the manager's `timeout`.
    heals_over_group: bool = False

    def with_pg_transport(self) -> "Torchft":
        return replace(self, name=f"{self.name}, PGTransport", heals_over_group=True)

    def with_time_to_heal(self, seconds: float) -> "Torchft":
        """Raises the two timeouts that have to outlast a heal.

        The others wait for it in their collective. If the next quorum forms before it is over, the
        replica that is left out needs a heal in its turn, and the job is never whole again.
        """
        kept = [flag for flag in self.flags if not flag.startswith("--join_timeout_ms")]
        flags = (*kept, f"--join_timeout_ms={1000 * seconds:.0f}")
        return replace(self, flags=flags, collective_timeout=timedelta(seconds=seconds))

    @contextlib.contextmanager
    def lighthouse(self, min_replicas: int, host: str = "127.0.0.1") -> Iterator[Server]:
        address = free_address(host)
        command = Path(sys.executable).with_name("torchft_lighthouse")
        flags = ["--bind", address, "--min_replicas", min_replicas, *self.flags]
        # It logs every request, and should not have to pay for a disk.
        with Program(command, *flags, quiet=True) as program:
            deadline = time.monotonic() + PATIENCE
            while not _listens(address):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{command} does not listen")
                time.sleep(0.05)
            yield Server(address, program.pid)

    @contextlib.contextmanager
    def manager(self, config: ReplicaConfig, state: State) -> Iterator[Any]:
        # Under torchrun this store would exist already.
        host = socket.gethostbyname(socket.gethostname())
        store = TCPStore(host, 0, is_master=True, wait_for_workers=False)
        # Without a collective, the donor of `init_sync` would not wait for the others.
        options = {"init_sync": False, **self.options}
        timeout = self.collective_timeout or self.options.get("timeout", timedelta(seconds=60))
        group = torchft.ProcessGroupGloo(timeout)
        if self.heals_over_group:
            # Given the joiner's own state, it receives in place, which is its fastest way.
            options["checkpoint_transport"] = PGTransport(
                group, timeout, torch.device("cpu"), lambda: {"user": {"default": state.save()}}
            )
        yield torchft.Manager(
            pg=group,
            load_state_dict=state.load,
            state_dict=state.save,
            min_replica_size=config.min_replicas,
            replica_id=f"r{config.number}",
            lighthouse_addr=f"http://{config.address}",
            hostname=socket.gethostname(),
            store_addr=host,
            store_port=store.port,
            rank=0,
            world_size=1,
            # By default the survivors give up while one of them waits out its collective.
            quorum_timeout=timedelta(seconds=PATIENCE),
            **options,
        )

    def train(self, config: ReplicaConfig, task: Task) -> Iterator[Attempt]:
        with self.manager(config, State(task.save, task.load)) as manager:
            module = _SurvivingDdp(manager, task.model)
            while True:
                index = manager.current_step() * config.replicas + config.number
                # These are the calls of torchft's optimizer wrapper, which would hide the verdict.
                manager.start_quorum()
                task.optimizer.zero_grad()
                loss = task.compute(module, index)
                if committed := manager.should_commit():
                    task.optimizer.step()
                step, contributors = manager.current_step(), manager.num_participants()
                contributed = int(committed and manager.is_participating())
                yield Attempt(step, committed, contributors, 1, contributed, loss)

    def idle(
        self, config: ReplicaConfig, state: State, reduced: torch.Tensor | None = None
    ) -> Iterator[bool]:
        with self.manager(config, state) as manager:
            yield False
            while True:
                manager.start_quorum()
                manager.wait_quorum()
                if reduced is not None:
                    manager.allreduce(reduced).wait()
                yield manager.should_commit()

    @contextlib.contextmanager
    def updating(self, config: ReplicaConfig, model: Model) -> Iterator[Iterator[Attempt]]:
        def load(received: dict[str, torch.Tensor]) -> None:
            for name, tensor in model.tensors.items():
                tensor.copy_(received[name])

        def attempts() -> Iterator[Attempt]:
            while True:
                manager.start_quorum()
                model.compute(model.gradient)
                manager.allreduce(model.gradient).wait()
                if committed := manager.should_commit():
                    model.update(model.gradient)
                contributed = int(committed and manager.is_participating())
                yield Attempt(
                    manager.current_step(), committed, manager.num_participants(), 1, contributed
                )

        with self.manager(config, State(lambda: model.tensors, load)) as manager:
            yield attempts()


def _listens(address: str) -> bool:
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def train_stock(config: ReplicaConfig, task: Task) -> Iterator[Attempt]:
    """PyTorch's own DistributedDataParallel on Gloo, which survives nothing."""
    join_gloo(config)
    module = nn.parallel.DistributedDataParallel(task.model)
    for step in range(sys.maxsize):
        task.optimizer.zero_grad()
        loss = task.compute(module, step * config.replicas + config.number)
        task.optimizer.step()
        yield Attempt(step + 1, True, config.min_replicas, 1, 1, loss)


def join_gloo(config: ReplicaConfig) -> None:
    dist.init_process_group(
        "gloo", f"tcp://{config.address}", rank=config.number, world_size=config.min_replicas
    )


# Milliseconds, by the name of the setting.
Timeouts = dict[str, int]


def tuned_lightship(timeouts: Timeouts) -> Lightship:
    options = {f"{name}_timeout": timeouts[name] / 1000 for name in ("heartbeat", "straggler")}
    return Lightship(LIGHTSHIP_TUNED, options)


def tuned_torchft(timeouts: Timeouts) -> Torchft:
    return Torchft(
        TORCHFT_TUNED,
        (
            f"--heartbeat_timeout_ms={timeouts['heartbeat']}",
            f"--join_timeout_ms={timeouts['join']}",
            "--quorum_tick_ms=5",
        ),
        {"heartbeat_interval": timedelta(milliseconds=timeouts["heartbeat"] / 8)},
        timedelta(milliseconds=timeouts["collective"]),
    )


class Tuned(NamedTuple):
    """The winners of the sweep."""

    lightship: Lightship
    torchft: Torchft


LIGHTSHIP_TUNED = "Lightship, tuned"
TORCHFT_TUNED = "torchft, tuned"
USERS_TIMEOUT = 10

LIGHTSHIP = Lightship("Lightship")
# Its timeouts of 60 s matter only in a fault, and a heal over a slow link needs them.
TORCHFT = Torchft("torchft")
# The collective's timeout is torchtitan's, and the lighthouse's is that in torchft's README.
TORCHFT_AS_USED = Torchft(
    f"torchft, {USERS_TIMEOUT} s",
    (f"--join_timeout_ms={1000 * USERS_TIMEOUT}",),
    collective_timeout=timedelta(seconds=USERS_TIMEOUT),
)
AT_DEFAULTS: list[Contender] = [LIGHTSHIP, TORCHFT]
