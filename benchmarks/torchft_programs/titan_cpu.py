"""Lets torchtitan's Llama 3 train on the CPU, by replacing only what needs a GPU."""

import os
import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

from torch.distributed.fsdp import FSDPModule


def adapt() -> None:
    """Must come before any other import of torchtitan."""
    os.environ["LOCAL_RANK"] = "0"
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()  # Needs Triton.
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", MagicMock()
    utils.device_module.get_device_name.return_value = "CPU"
    utils.device_module.get_device_properties.return_value = SimpleNamespace(total_memory=1)
    utils.device_module.memory_stats.return_value = {}
    utils.device_module.device_count.return_value = 1
    utils.device_module.current_device.return_value = 0

    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    # FlexAttention has no backward pass on the CPU.
    llama3.get_attention_config = lambda _: ScaledDotProductAttention.Config()


def build_trainer(config: Any) -> Any:
    config.training.disable_cuda_graphs = True
    config.training.mixed_precision_param = "float32"
    trainer = config.build()
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM.
    return trainer
