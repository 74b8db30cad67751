"""A callback that makes the `Trainer` of Transformers work with tpunb and with XLA's FSDP."""

from __future__ import annotations

import functools
from typing import Any

import torch
import transformers
from transformers.training_args import OptimizerNames

from tpunb.backends.torch_xla.tensors import copy_sharding, is_on_device, plain_name
from tpunb.backends.torch_xla.world import world
from tpunb.model.errors import TpunbError
from tpunb.process import hooks
from tpunb.process.patches import Patches
from tpunb.torch.exporting import export
from tpunb.torch.pacing import Pacer, report_numbers
from tpunb.torch.sharding import WRAPPERS, fsdp


def _is_ours(trainer: Any) -> bool:
    """Returns whether the trainer uses XLA's FSDP and has tpunb's callback."""
    callbacks = trainer.callback_handler.callbacks
    return bool(trainer.is_fsdp_xla_enabled) and any(isinstance(callback, TrainerCallback) for callback in callbacks)


def _wrap(trainer: Any, model: Any) -> Any:
    """Wraps the model with `fsdp`, as the trainer's `fsdp_config` asks, and then creates the optimizer."""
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
    """Does `load_state_dict` for a wrapped model, with weights that were saved without the wrappers' names."""
    own = model.state_dict(keep_vars=True)
    loaded = {id(tensor): weights[plain_name(name)] for name, tensor in own.items() if plain_name(name) in weights}
    # A tied weight is saved under one of its names.
    renamed = {name: loaded[id(tensor)] for name, tensor in own.items() if id(tensor) in loaded}
    unexpected = weights.keys() - set(map(plain_name, own))
    return torch.nn.Module.load_state_dict(model, renamed | {name: weights[name] for name in unexpected}, strict=False)


def _shard_like_parameters(optimizer: Any) -> None:
    """Shards an optimizer's state in the same way as its parameters.

    The state comes from a checkpoint unsharded, and would otherwise take its full size on every device.
    """
    for parameter, state in optimizer.state.items():
        for value in state.values():
            if is_on_device(value) and value.shape == parameter.shape:
                copy_sharding(parameter, value)


def _mend_trainer(patches: Patches) -> None:
    """Patches the `Trainer` class, so that it works under XLA's FSDP.

    Unpatched, it makes no optimizer, unties weights, and saves and loads them under the wrappers' names. The class is
    patched because a callback is not given its trainer. Trainers without this callback behave as before.
    """

    def wrap(wrap_model: Any, trainer: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        if training and _is_ours(trainer):
            return _wrap(trainer, model)
        return wrap_model(trainer, model, training, *args, **kwargs)

    def save(save_model: Any, trainer: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if _is_ours(trainer):
            export(trainer.model, output_dir or trainer.args.output_dir, trainer.processing_class)
        else:
            save_model(trainer, output_dir, *args, **kwargs)

    def resume_model(load_model: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if not (_is_ours(trainer) and isinstance(trainer.model, WRAPPERS)):  # it is wrapped once it has trained
            return load_model(trainer, *args, **kwargs)
        trainer.model.load_state_dict = functools.partial(_load_under_plain_names, trainer.model)
        try:
            load_model(trainer, *args, **kwargs)
        finally:
            del trainer.model.load_state_dict

    def resume_optimizer(load_optimizer: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        load_optimizer(trainer, *args, **kwargs)
        if _is_ours(trainer):
            _shard_like_parameters(trainer.optimizer)

    patches.wrap(transformers.Trainer, "_wrap_model", wrap)
    patches.wrap(transformers.Trainer, "save_model", save)
    patches.wrap(transformers.Trainer, "_load_from_checkpoint", resume_model)
    patches.wrap(transformers.Trainer, "_load_optimizer_and_scheduler", resume_optimizer)


class TrainerCallback(transformers.TrainerCallback):
    """Connects a Transformers `Trainer` to tpunb's dashboard, and makes XLA's FSDP work in it.

    Under `%%tpu_train`, the trainer's logs go to the dashboard, and the run can be stopped after any step. The
    callback also replaces fused AdamW, which has no kernel for XLA, with plain AdamW, and turns pinned memory off.

    If the trainer uses XLA's FSDP, it wraps the model with `tpunb.torch.fsdp` and saves it with `tpunb.torch.export`.
    Only host 0 writes the weights, so `resume_from_checkpoint` needs an `output_dir` that all hosts share.

    Raises:
        TpunbError: when training starts with XLA's FSDP and the connection is `--per-chip`, `xla_fsdp_v2` is off,
            or `load_best_model_at_end` is set.

    Example:
        args = transformers.TrainingArguments("out", fsdp=True, fsdp_config={"xla": True, "xla_fsdp_v2": True})
        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[tpunb.torch.TrainerCallback()])
        trainer.train()
    """

    def __init__(self) -> None:
        hooks.TRAINER.install_once(_mend_trainer)
        self._pacer: Pacer | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not hooks.TRAINER.is_on and (getattr(args, "fsdp_config", None) or {}).get("xla"):
            hooks.TRAINER.require(_mend_trainer)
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
        logs = logs or {}
        if "train_runtime" in logs:  # this is the summary at the end, not a step
            return
        values = {name: value for name, value in logs.items() if name != "epoch"}
        report_numbers(values, state.global_step - 1)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._pacer:
            self._pacer.close()
            self._pacer = None
