"""What the adapter overrides or calls in Transformers. Importing this module checks for it."""

from lightship.torch._frameworks import require

_TRAINER = """
    _clip_grad_norm _evaluate _finalize_training _get_grad_norm _get_learning_rate
    _get_num_items_in_batch _get_output_dir _init_training_state _inner_training_loop
    _maybe_log_save_evaluate _prepare_for_training _push_from_checkpoint _save_checkpoint
    _track_num_input_tokens create_accelerator_and_postprocess evaluation_loop floating_point_ops
    loss_is_scaled_for_ga prediction_step set_initial_training_values training_step
"""

require(
    "transformers",
    "5.27",
    "5.27",
    {
        "transformers": [f"Trainer.{name}" for name in _TRAINER.split()],
        "transformers.optimization": ["GreedyLR"],
        "transformers.trainer_callback": ["ExportableState"],
        "transformers.trainer_utils": ["rotate_checkpoints"],
    },
)
