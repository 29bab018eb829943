"""A sampler that divides a dataset between the replicas in advance."""

from typing import Any

import torch.distributed as dist
from torch.utils import data


class DistributedSampler(data.DistributedSampler[Any]):
    """PyTorch's sampler, with one share for each rank of each of `num_replica_groups` replicas.

    Nobody reads the share of a replica that is down. lightship.torch.Loader reads every sample.
    """

    def __init__(
        self,
        dataset: data.Dataset[Any],
        replica_rank: int,
        num_replica_groups: int,
        group_rank: int | None = None,
        num_replicas: int | None = None,
        **kwargs: Any,
    ) -> None:
        """`group_rank` and `num_replicas` are the rank and the world size within the replica."""
        ranks = dist.get_world_size() if num_replicas is None else num_replicas
        index = dist.get_rank() if group_rank is None else group_rank
        self.global_rank = replica_rank * ranks + index
        self.global_world_size = num_replica_groups * ranks
        super().__init__(dataset, self.global_world_size, self.global_rank, **kwargs)
