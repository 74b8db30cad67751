"""Attach a notebook to a TPU slice: `%load_ext tpunb`, then `%tpu_connect`."""

from __future__ import annotations

import importlib
from typing import Any

from tpunb.model.errors import ConnectError, DivergenceError, HostLostError, RemoteError, TpunbError

__version__ = "0.1.0"

# Imported on first use, so that loading the extension is quick and a host loads no client.
_HOMES = {
    "tpunb.client.connect": ("connect", "current", "plan"),
    "tpunb.client.colocated": ("colocated",),
    "tpunb.client.detect": ("detect",),
    "tpunb.cluster.detect.environments": ("ClusterEnv",),
    "tpunb.client.submit": ("submit",),
    "tpunb.client.runs.run": ("Run",),
    "tpunb.client.runs.catalog": ("runs",),
    "tpunb.training.batches": ("shard_batches",),
    "tpunb.training.checkpoints": ("Checkpoints",),
    "tpunb.training.collectives": ("all_gather", "barrier", "broadcast", "reduce"),
    "tpunb.training.datasets": ("dataset",),
    "tpunb.training.loop": ("report", "steps"),
    "tpunb.client.slice": ("Slice",),
    "tpunb.runtime.api": ("forget", "host_count", "host_index", "kept", "rank", "world_size"),
}
_LAZY = {name: module for module, names in _HOMES.items() for name in names}
__all__ = ["ConnectError", "DivergenceError", "HostLostError", "RemoteError", "TpunbError"]
__all__ += sorted(_LAZY)


def __getattr__(name: str) -> Any:
    if name == "torch":
        return importlib.import_module("tpunb.torch")
    if name not in _LAZY:
        raise AttributeError(f"module 'tpunb' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("tpunb.magics").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("tpunb.magics").unload(shell)
