"""Runs Ray Train's torchft example on a Ray of its own, which replaces each worker that dies."""

import importlib
import os
import sys
from typing import Any

# Ray reads these when it is imported. The second keeps it to the loopback address, without which
# it would look for a route to the internet to learn its own.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray
import torchft
from ray._private.node import Node
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.train.v2.torch.torchft_config import TorchftConfig

from torchft_programs.observer import Observer, folder
from torchft_programs.records import REPLICAS

EXAMPLE = "ray.train.v2.examples.pytorch.torchft_linear_example"


class LastStep:
    """Stands for the example's `num_steps`, which is not known until the kills are over."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __gt__(self, step: int) -> bool:
        return self._observer.last_step > step

    def __le__(self, step: int) -> bool:
        return not self > step


def work(config: dict[str, Any]) -> None:
    if config["mend_hook"]:
        from compare.contenders import _SurvivingDdp

        torchft.DistributedDataParallel = _SurvivingDdp
    example = importlib.import_module(EXAMPLE)
    observer = Observer(ray.train.get_context().get_world_rank(), rank=0)
    example.train_func(config | {"num_steps": LastStep(observer)})
    observer.finish()


def main() -> None:
    # Even with no dashboard and no statistics, that server asks the clouds' metadata addresses
    # which of them it runs in. So does Ray itself if it finds a TPU.
    Node.start_api_server = lambda *_, **__: None
    ray.init(
        "local",
        num_cpus=REPLICAS + 1,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=100 << 20,
        include_dashboard=False,
        _temp_dir=str(folder()),
    )
    config = {
        "mend_hook": "--mend" in sys.argv,
        # At its usual rate the line is fitted before the second kill, and the weights stand still.
        "lr": 1e-4,
        # Otherwise the survivor waits in `ray.train.report` for the victim's replacement.
        "training_requires_all_workers": False,
    }
    TorchTrainer(
        work,
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=REPLICAS),
        torch_config=TorchftConfig(lighthouse_kwargs={"min_replicas": 1}, backend="gloo"),
        run_config=RunConfig(
            storage_path=str(folder()), failure_config=FailureConfig(max_failures=-1)
        ),
    ).fit()


if __name__ == "__main__":
    main()
