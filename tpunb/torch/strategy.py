"""A Lightning strategy that trains in the processes that tpunb has already started."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from lightning.fabric.plugins.environments import XLAEnvironment
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.strategies import XLAStrategy
from lightning.pytorch.utilities import rank_zero_only

from tpunb.backends.torch_xla.world import world
from tpunb.runtime.context import require_runtime
from tpunb.torch.pacing import Pacer, report_numbers
from tpunb.torch.sharding import start_alike, tied_weights
from tpunb.training import collectives
from tpunb.training.batches import shard_batches


class _Accelerator(XLAAccelerator):
    """An accelerator that reports one device and looks for no others, as the process is already attached."""

    is_available = staticmethod(lambda: True)
    auto_device_count = staticmethod(lambda: 1)
    parse_devices = staticmethod(lambda devices: 1)
    get_parallel_devices = staticmethod(lambda devices: [torch_xla.device()])


class _Environment(XLAEnvironment):
    """Tells Lightning the ranks of tpunb's processes, and that it must not start any of its own."""

    creates_processes_externally = True

    def world_size(self) -> int:
        return world.count

    def global_rank(self) -> int:
        return world.rank

    def node_rank(self) -> int:
        return require_runtime("torch.LightningStrategy").hosts[world.rank]

    def local_rank(self) -> int:
        return require_runtime("torch.LightningStrategy").hosts[: world.rank].count(self.node_rank())


class _Reporter(Callback):
    """Reports the loss and the logged metrics to the dashboard, and lets the run stop after any step."""

    _pacer: Pacer | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._pacer = Pacer(trainer.global_step, trainer.estimated_stepping_batches)
        self._done = trainer.global_step

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if self._pacer and trainer.global_step > self._done:
            self._done = trainer.global_step
            loss = {"loss": outputs["loss"]} if isinstance(outputs, dict) and "loss" in outputs else {}
            report_numbers(loss | dict(trainer.callback_metrics), self._done - 1)
            if not self._pacer.reach(self._done):
                trainer.should_stop, trainer.fit_loop.min_epochs = True, 0

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            report_numbers(trainer._results.metrics(False)["callback"], trainer.global_step - 1)

    def on_train_end(self, *_: Any) -> None:
        if self._pacer:
            self._pacer.close()
            self._pacer = None

    on_exception = on_train_end


class _Loader:
    """Puts a loader's batches on the devices. It doesn't split them, as Lightning has given each rank its part."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return shard_batches(iter(self._loader))


class LightningStrategy(XLAStrategy):
    """A Lightning strategy for data-parallel training in the processes that are attached to the slice.

    Leave `accelerator` and `devices` out of the `Trainer`'s arguments. Under `%%tpu_train`, the loss and the logged
    metrics go to the dashboard, and the run can be stopped after any step.

    Args:
        sync_module_states: Whether to give every rank the weights and buffers of rank 0 when the trainer sets up.
        **options: Further arguments for Lightning's `XLAStrategy`, other than `accelerator`.

    Raises:
        TpunbError: when the trainer sets up with `sync_module_states` on, and the ranks have built different models.

    Example:
        trainer = lightning.Trainer(strategy=tpunb.torch.LightningStrategy(), max_steps=1000)
        trainer.fit(module, loader)
    """

    def __init__(self, sync_module_states: bool = True, **options: Any) -> None:
        super().__init__(accelerator=_Accelerator(), sync_module_states=False, **options)
        self.cluster_environment = _Environment()
        self._start_alike = sync_module_states
        self._launched = True
        rank_zero_only.rank = world.rank

    def _configure_launcher(self) -> None:
        self._launcher = None

    def setup_distributed(self) -> None:
        rank_zero_only.rank = self.global_rank

    def setup(self, trainer: Any) -> None:
        if self._start_alike:
            start_alike(self.model)
        if not any(isinstance(callback, _Reporter) for callback in trainer.callbacks):
            trainer.callbacks.append(_Reporter())
        super().setup(trainer)

    def teardown(self) -> None:
        torch_xla.sync()
        ties, debugging = tied_weights(self.lightning_module), os.getenv("PT_XLA_DEBUG")
        super().teardown()
        self._launched = True
        if debugging and not self.debug:  # Lightning's teardown has removed the variable
            os.environ["PT_XLA_DEBUG"] = debugging
        for (first_owner, first_name), *others in ties:  # moving back to the CPU has untied the weights
            for owner, name in others:
                setattr(owner, name, getattr(first_owner, first_name))

    def process_dataloader(self, dataloader: Any) -> Any:
        return dataloader if isinstance(dataloader, _Loader) else _Loader(dataloader)

    def barrier(self, *_: Any, **__: Any) -> None:
        collectives.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return collectives.broadcast(obj, src)

    def reduce(self, output: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        name = str(getattr(reduce_op, "name", reduce_op) or "sum").lower()
        tensor = torch.as_tensor(output, device=None if torch.is_tensor(output) else self.root_device)
        if tensor.is_xla and not world.per_chip and torch.is_tensor(output):
            return tensor  # under SPMD, a device tensor already covers the whole batch
        reduced = collectives.reduce(tensor.float() if tensor.dtype == torch.bfloat16 else tensor, name)
        return torch.as_tensor(reduced).to(tensor.device)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(collectives.reduce(int(decision), "min" if all else "max"))

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if tensor.is_xla and not world.per_chip:
            return tensor.unsqueeze(0)
        return torch.stack(collectives.all_gather(tensor, sync_grads))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        torch_xla.sync()
        # On all ranks, as reading a sharded tensor launches a gather.
        super().save_checkpoint(xm._maybe_convert_to_cpu(checkpoint), filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.checkpoint_io.remove_checkpoint(filepath)
