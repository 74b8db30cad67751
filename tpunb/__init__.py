"""Attach a notebook to a TPU slice: `%load_ext tpunb`, then `%tpu_connect`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tpunb.model.errors import ConnectError, DivergenceError, HostLostError, RemoteError, TpunbError
from tpunb.version import __version__ as __version__

if TYPE_CHECKING:  # so that editors and type checkers see the real names
    from tpunb.client.colocated import colocated as colocated
    from tpunb.client.connect import connect as connect
    from tpunb.client.connect import current as current
    from tpunb.client.connect import plan as plan
    from tpunb.client.detect import detect as detect
    from tpunb.client.programs.profiles import read_profile as read_profile
    from tpunb.client.refs import Ref as Ref
    from tpunb.client.runs.catalog import runs as runs
    from tpunb.client.runs.run import Run as Run
    from tpunb.client.slice import Slice as Slice
    from tpunb.client.submit import submit as submit
    from tpunb.cluster.detect.environments import ClusterEnv as ClusterEnv
    from tpunb.model.hosts import SliceInfo as SliceInfo
    from tpunb.runtime.api import forget as forget
    from tpunb.runtime.api import host_count as host_count
    from tpunb.runtime.api import host_index as host_index
    from tpunb.runtime.api import kept as kept
    from tpunb.runtime.api import rank as rank
    from tpunb.runtime.api import world_size as world_size
    from tpunb.training.batches import shard_batches as shard_batches
    from tpunb.training.collectives import all_gather as all_gather
    from tpunb.training.collectives import barrier as barrier
    from tpunb.training.collectives import broadcast as broadcast
    from tpunb.training.collectives import reduce as reduce
    from tpunb.training.datasets import dataset as dataset
    from tpunb.training.loop import report as report
    from tpunb.training.loop import steps as steps
    from tpunb.training.media import Histogram as Histogram
    from tpunb.training.media import Image as Image
    from tpunb.training.saving.checkpoints import Checkpoints as Checkpoints
    from tpunb.training.stretches import report_steps as report_steps

# Imported on first use, so that loading the extension is quick and a host loads no client.
_HOMES = {
    "tpunb.client.connect": ("connect", "current", "plan"),
    "tpunb.client.colocated": ("colocated",),
    "tpunb.client.programs.profiles": ("read_profile",),
    "tpunb.client.detect": ("detect",),
    "tpunb.cluster.detect.environments": ("ClusterEnv",),
    "tpunb.client.submit": ("submit",),
    "tpunb.client.runs.run": ("Run",),
    "tpunb.client.runs.catalog": ("runs",),
    "tpunb.training.batches": ("shard_batches",),
    "tpunb.training.saving.checkpoints": ("Checkpoints",),
    "tpunb.training.collectives": ("all_gather", "barrier", "broadcast", "reduce"),
    "tpunb.training.datasets": ("dataset",),
    "tpunb.training.loop": ("report", "steps"),
    "tpunb.training.stretches": ("report_steps",),
    "tpunb.training.media": ("Histogram", "Image"),
    "tpunb.client.slice": ("Slice",),
    "tpunb.client.refs": ("Ref",),
    "tpunb.model.hosts": ("SliceInfo",),
    "tpunb.runtime.api": ("forget", "host_count", "host_index", "kept", "rank", "world_size"),
}
_LAZY = {name: module for module, names in _HOMES.items() for name in names}
__all__ = ["ConnectError", "DivergenceError", "HostLostError", "RemoteError", "TpunbError"]
__all__ += sorted(_LAZY)


def _load(name: str) -> Any:
    if name == "torch":
        return importlib.import_module("tpunb.torch")
    if name not in _LAZY:
        raise AttributeError(f"module 'tpunb' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_LAZY[name]), name)
    return value


if not TYPE_CHECKING:  # a type checker would accept any misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    importlib.import_module("tpunb.magics").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("tpunb.magics").unload(shell)
