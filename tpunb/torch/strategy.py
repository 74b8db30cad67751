"""`LightningStrategy`."""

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
    """The process is attached already, and has one device."""

    is_available = staticmethod(lambda: True)
    auto_device_count = staticmethod(lambda: 1)
    parse_devices = staticmethod(lambda devices: 1)
    get_parallel_devices = staticmethod(lambda devices: [torch_xla.device()])


class _Environment(XLAEnvironment):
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
    """Lightning has already given each rank its own part."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return shard_batches(iter(self._loader))


class LightningStrategy(XLAStrategy):
    """Trains in the attached processes, and reports to the dashboard: `Trainer(strategy=LightningStrategy())`."""

    def __init__(self, sync_module_states: bool = True, **options: Any) -> None:
        super().__init__(accelerator=_Accelerator(), sync_module_states=False, **options)
        self.cluster_environment, self._start_alike, self._launched = _Environment(), sync_module_states, True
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
        os.environ.update({"PT_XLA_DEBUG": debugging} if debugging and not self.debug else {})
        for first, *others in ties:  # moving back to the CPU has undone them
            for owner, name in others:
                setattr(owner, name, getattr(*first))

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
            return tensor  # under SPMD it is of the whole batch already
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
