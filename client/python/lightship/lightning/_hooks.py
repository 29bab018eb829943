"""The names that this adapter uses and Lightning does not promise to keep."""

from lightship.torch._frameworks import require


def _of(owner: str, names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names.split()]


require(
    "lightning",
    "2.6",
    "2.6",
    {
        "lightning.fabric.utilities.cloud_io": ["get_filesystem"],
        "lightning.fabric.utilities.logger": ["_add_prefix"],
        "lightning.pytorch": [
            "LightningModule._on_before_batch_transfer",
            *_of("callbacks.ModelCheckpoint", "file_exists _link_checkpoint"),
            "callbacks.WeightAveraging",
        ],
        "lightning.pytorch.loggers.csv_logs": ["ExperimentWriter._check_log_dir_exists"],
        "lightning.pytorch.loggers.utilities": ["_log_hyperparams"],
        "lightning.pytorch.loops": [
            *_of("_FitLoop", "run done setup_data on_run_start on_run_end"),
            *_of(
                "_TrainingEpochLoop",
                "_build_kwargs _should_accumulate _should_check_val_epoch _should_check_val_fx "
                "on_advance_end update_lr_schedulers",
            ),
            *_of(
                "_AutomaticOptimization",
                "_on_before_zero_grad _optimizer_step _optimizer_zero_grad _training_step",
            ),
            "_EvaluationLoop._on_evaluation_epoch_end",
        ],
        "lightning.pytorch.trainer.call": [
            "_call_callback_hooks",
            "_call_callbacks_load_state_dict",
            "_call_callbacks_state_dict",
            "_call_lightning_module_hook",
            "_call_strategy_hook",
        ],
        "lightning.pytorch.trainer.connectors.logger_connector.logger_connector": _of(
            "_LoggerConnector",
            "epoch_end_reached on_batch_end on_batch_start on_epoch_end "
            "update_train_epoch_metrics update_train_step_metrics",
        ),
        "lightning.pytorch.trainer.connectors.logger_connector.result": _of(
            "_ResultCollection", "_get_cache log update_metrics valid_items"
        ),
        "lightning.pytorch.trainer.connectors.signal_connector": [
            "_SignalConnector.register_signal_handlers"
        ],
    },
)
