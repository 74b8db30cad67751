"""Training with torch_xla, on the hosts: `fsdp`, `export`, `LightningStrategy` and `TrainerCallback`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tpunb.model.errors import TpunbError, needs_extra
from tpunb.runtime.context import require_runtime

if TYPE_CHECKING:  # so that editors and type checkers see the real names
    from tpunb.torch.callback import TrainerCallback as TrainerCallback
    from tpunb.torch.exporting import export as export
    from tpunb.torch.sharding import fsdp as fsdp
    from tpunb.torch.strategy import LightningStrategy as LightningStrategy

_HOMES = {"fsdp": "sharding", "export": "exporting", "LightningStrategy": "strategy", "TrainerCallback": "callback"}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tpunb.torch' has no attribute {name!r}")
    # Checked first, as importing torch_xla anywhere else could take the chips.
    if require_runtime(f"torch.{name}").backend.name != "torch_xla":
        raise TpunbError(f"tpunb.torch.{name} needs a connection made with --backend torch_xla.")
    with needs_extra("torch", f"tpunb.torch.{name}"):
        return getattr(importlib.import_module(f"tpunb.torch.{_HOMES[name]}"), name)
