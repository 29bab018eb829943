"""How the ranks of a replica divide the model and the data between them."""

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from lightship._errors import UsageError
from lightship._manager import Manager
from lightship.torch import _random
from lightship.torch._model import Model

DataParallel = DeviceMesh | ProcessGroup | None


class Layout:
    """Says which slice of each batch this rank reads, and seeds torch to match.

    Ranks with the same `data_rank` read the same samples. There are `data_size` different slices.
    """

    def __init__(self, model: Model, data_parallel: DataParallel) -> None:
        if data_parallel is not None:
            raise UsageError("all ranks of a replica are data-parallel; leave data_parallel out")
        self.model = model
        self.data_rank = 0
        self.data_size = 1

    def attach(self, manager: Manager) -> None:
        """Called once on every rank, after connecting. Raises if the layout cannot be trained."""
        self.model.check_spans(manager.ranks_per_replica)
        self.data_rank, self.data_size = manager.rank, manager.ranks_per_replica

    def seed_batch(self, seed: int, index: int) -> None:
        """Seeds torch for the forward and backward pass of the job's batch `index`."""
        _random.seed_torch(seed, "step", index, self.data_rank)

    def seed_update(self, seed: int, step: int) -> None:
        """Seeds torch for an update, alike on all replicas."""
        _random.seed_torch(seed, "update", step, self.data_rank)
