"""`TrainerCallback`."""

from __future__ import annotations

import functools
from typing import Any

import transformers
from transformers.training_args import OptimizerNames

from tpunb.backends.torch_xla.world import world
from tpunb.records.errors import TpunbError
from tpunb.torch.exporting import export
from tpunb.torch.pacing import Pacer, report_numbers
from tpunb.torch.sharding import WRAPPERS, fsdp


def _is_ours(trainer: Any) -> bool:
    callbacks = trainer.callback_handler.callbacks
    return bool(trainer.is_fsdp_xla_enabled) and any(isinstance(callback, TrainerCallback) for callback in callbacks)


def _wrap(trainer: Any, model: Any) -> Any:
    config = trainer.args.fsdp_config
    if world.per_chip or not config["xla_fsdp_v2"]:
        raise TpunbError(
            "Trainer would average FSDP v1's shards of different weights. Connect without --per-chip, and set "
            "xla_fsdp_v2 to True."
        )
    if trainer.args.load_best_model_at_end:
        raise TpunbError(
            "load_best_model_at_end would silently load nothing into a model under XLA's FSDP. Leave it out, and "
            "load trainer.state.best_model_checkpoint with from_pretrained afterwards."
        )
    if not isinstance(model, WRAPPERS):
        model = fsdp(
            model,
            config.get("transformer_layer_cls_to_wrap"),
            min_params=config.get("min_num_params") or None,
            checkpoint=config["xla_fsdp_grad_ckpt"],
        )
    trainer.create_optimizer(model)
    return model


@functools.cache
def _mend_trainer() -> None:
    """Under XLA's FSDP, Trainer makes no optimizer, unties weights, and saves them under the wrappers' names.

    A callback isn't given its trainer, so the class is changed, for those trainers that have this callback.
    """
    wrap_model, save_model = transformers.Trainer._wrap_model, transformers.Trainer.save_model

    def wrap(trainer: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        return (
            _wrap(trainer, model)
            if training and _is_ours(trainer)
            else wrap_model(trainer, model, training, *args, **kwargs)
        )

    def save(trainer: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if _is_ours(trainer):
            export(trainer.model, output_dir or trainer.args.output_dir, trainer.processing_class)
        else:
            save_model(trainer, output_dir, *args, **kwargs)

    transformers.Trainer._wrap_model, transformers.Trainer.save_model = wrap, save


class TrainerCallback(transformers.TrainerCallback):
    """Reports a Trainer's logs to the dashboard, makes its steps places to stop, and makes XLA's FSDP work in it."""

    def __init__(self) -> None:
        _mend_trainer()
        self._pacer: Pacer | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.optim == OptimizerNames.ADAMW_TORCH_FUSED:  # the default, which has no kernel for XLA
            args.optim = OptimizerNames.ADAMW_TORCH

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_train_end()
        self._pacer = Pacer(state.global_step, state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._pacer and not self._pacer.reach(state.global_step):
            control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        if "train_runtime" not in (logs or {}):  # the summary at the end
            report_numbers(
                {name: value for name, value in (logs or {}).items() if name != "epoch"}, state.global_step - 1
            )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._pacer:
            self._pacer.close()
            self._pacer = None
