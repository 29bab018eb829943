"""What the adapter overrides or calls in Accelerate. Importing this module checks for it."""

from lightship.torch._frameworks import require

_ACCELERATOR = """
    accumulate backward check_trigger clip_grad_norm_ clip_grad_value_ end_training init_trackers
    is_main_process load_state log no_sync prepare_data_loader prepare_model prepare_scheduler
    save_state set_trigger skip_first_batches sync_gradients unscale_gradients
"""

require(
    "accelerate",
    "1.16",
    "1.16",
    {
        "accelerate": [f"Accelerator.{name}" for name in _ACCELERATOR.split()],
        "accelerate.optimizer": ["AcceleratedOptimizer.step_was_skipped"],
        "accelerate.scheduler": ["AcceleratedScheduler.step"],
    },
)
