"""`TrainerCallback`."""

from __future__ import annotations

import functools
from typing import Any

import torch
import transformers
from transformers.training_args import OptimizerNames

from tpunb.backends.torch_xla.tensors import copy_sharding, is_on_device, plain_name
from tpunb.backends.torch_xla.world import world
from tpunb.model.errors import TpunbError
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


def _load_under_plain_names(model: Any, weights: dict[str, Any], *_: Any, **__: Any) -> Any:
    """`load_state_dict` for a wrapped model, of weights that were saved without the wrappers' names."""
    own = model.state_dict(keep_vars=True)
    loaded = {id(tensor): weights[plain_name(name)] for name, tensor in own.items() if plain_name(name) in weights}
    # A tied weight is saved under one of its names.
    renamed = {name: loaded[id(tensor)] for name, tensor in own.items() if id(tensor) in loaded}
    unexpected = weights.keys() - set(map(plain_name, own))
    return torch.nn.Module.load_state_dict(model, renamed | {name: weights[name] for name in unexpected}, strict=False)


def _shard_like_parameters(optimizer: Any) -> None:
    """An optimizer's state comes from a checkpoint whole, and would take as much memory on every device."""
    for parameter, state in optimizer.state.items():
        for value in state.values():
            if is_on_device(value) and value.shape == parameter.shape:
                copy_sharding(parameter, value)


@functools.cache
def _mend_trainer() -> None:
    """Under XLA's FSDP, Trainer makes no optimizer, unties weights, and saves and loads them by the wrappers' names.

    A callback isn't given its trainer, so the class is changed, for those trainers that have this callback.
    """
    wrap_model, save_model = transformers.Trainer._wrap_model, transformers.Trainer.save_model
    load_model = transformers.Trainer._load_from_checkpoint
    load_optimizer = transformers.Trainer._load_optimizer_and_scheduler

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

    def resume_model(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not (_is_ours(trainer) and isinstance(trainer.model, WRAPPERS)):  # it is wrapped once it has trained
            return load_model(trainer, *args, **kwargs)
        trainer.model.load_state_dict = functools.partial(_load_under_plain_names, trainer.model)
        try:
            load_model(trainer, *args, **kwargs)
        finally:
            del trainer.model.load_state_dict

    def resume_optimizer(trainer: Any, *args: Any, **kwargs: Any) -> None:
        load_optimizer(trainer, *args, **kwargs)
        if _is_ours(trainer):
            _shard_like_parameters(trainer.optimizer)

    transformers.Trainer._wrap_model, transformers.Trainer.save_model = wrap, save
    transformers.Trainer._load_from_checkpoint = resume_model
    transformers.Trainer._load_optimizer_and_scheduler = resume_optimizer


class TrainerCallback(transformers.TrainerCallback):
    """Reports a Trainer's logs to the dashboard, makes its steps places to stop, and makes XLA's FSDP work in it."""

    def __init__(self) -> None:
        _mend_trainer()
        self._pacer: Pacer | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.optim == OptimizerNames.ADAMW_TORCH_FUSED:  # the default, which has no kernel for XLA
            args.optim = OptimizerNames.ADAMW_TORCH
        args.dataloader_pin_memory = False  # it is for GPUs, and fails once anything has imported torchax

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
