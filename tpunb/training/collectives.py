"""Collectives on Python values. They go through the guard, so a host that skips one causes an error."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tpunb.guard.votes import Offer
from tpunb.model.errors import TpunbError
from tpunb.process.frames import call_site
from tpunb.runtime.context import require_runtime
from tpunb.transport.serialization import pack, unpack

_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "avg": np.mean, "min": np.min, "max": np.max}


def _meet(kind: str, what: str, payload: Any) -> Any:
    runtime = require_runtime(what)
    activation = runtime.own_thread(what)
    site = call_site() if activation.request.guard else ()
    return runtime.guard.agree(activation, Offer(kind, None, what, site, f"tpunb.{what}", payload))


def tally(what: str, value: Hashable) -> dict[Any, int]:
    """The distinct values among the ranks, each with the first rank that gave it."""
    return _meet("tally", what, value)


def _gather(what: str, value: Any, gives: bool = True, kind: str = "gather") -> list[Any]:
    (runtime := require_runtime(what)).share_classes(runtime.own_thread(what))
    parcels = _meet(kind, what, pack(value, f"the argument of {what}").copy() if gives else None)
    return [unpack(parcel, f"the result of {what}") for parcel in parcels]


class Peers:
    """Plain exchanges for tpunb's own use, under the name of the call that the user made."""

    def __init__(self, what: str) -> None:
        runtime, self._what = require_runtime(what), what
        self.rank, self.count, self.note = runtime.rank, len(runtime.hosts), runtime.note

    def all_gather(self, value: Any) -> list[Any]:
        return _gather(self._what, value)

    def broadcast(self, value: Any) -> Any:
        return _gather(self._what, value, gives=self.rank == 0)[0]


def _flush_together(what: str) -> None:
    if (backend := require_runtime(what).backend).is_lazy:
        tally(what, None)
        backend.flush()


def barrier() -> None:
    """Returns once every rank has called it."""
    tally("barrier()", None)


def broadcast(obj: Any = None, src: int = 0) -> Any:
    """Rank `src`'s `obj`, on every rank."""
    runtime = require_runtime("broadcast()")
    if src not in range(len(runtime.hosts)):
        raise TpunbError(f"There is no rank {src!r} to broadcast from. Choose one from 0 to {len(runtime.hosts) - 1}.")
    _flush_together(f"broadcast(src={src})")
    return _gather(f"broadcast(src={src})", obj, gives=runtime.rank == src)[0]


def all_gather(obj: Any, sync_grads: bool = False) -> list[Any]:
    """Every rank's `obj`, by rank, on every rank. With `sync_grads`, gradients flow back to each rank's tensor."""
    peers = Peers(what := "all_gather()")
    if (gathered := require_runtime(what).backend.gather_array(obj, sync_grads, peers)) is not None:
        return gathered
    _flush_together(what)
    return peers.all_gather(obj)


def reduce(value: Any, op: str = "sum") -> Any:
    """Combines numbers, arrays or pytrees of them across ranks. Arrays come back as NumPy arrays."""
    if op not in _REDUCTIONS:
        raise TpunbError(f"There is no reduction {op!r}. Use one of {', '.join(_REDUCTIONS)}.")
    backend = require_runtime("reduce()").backend
    leaves: dict[str, np.ndarray] = {}

    def collect(path: str, leaf: Any) -> None:
        if (array := backend.as_array(leaf)) and not array.is_whole:
            raise TpunbError(
                f"reduce(): value{path} spans hosts, so it is already global. Reduce it with the framework."
            )
        leaves[path] = backend.to_numpy(leaf)
        # As a plain array, it would lose its mask or its labels.
        if leaves[path].dtype.kind in "OSUMm" or isinstance(leaf, np.ma.MaskedArray) or hasattr(leaf, "iloc"):
            raise TpunbError(
                f"reduce() can't combine value{path}, of type {type(leaf).__name__}. "
                "Give numbers of up to 64 bits or plain arrays, or use all_gather()."
            )

    def combine(parts: list[np.ndarray]) -> Any:
        stacked = np.stack(parts)
        if op == "sum" and stacked.ndim == 1 and stacked.dtype == np.int64:  # Python's ints don't wrap around
            return np.asarray(sum(stacked.tolist()))[()]
        narrow = stacked.dtype.itemsize < 4 and "float" in stacked.dtype.name  # too coarse to add up in
        result = _REDUCTIONS[op](stacked.astype(np.float32) if narrow else stacked, axis=0)
        return result.astype(stacked.dtype) if narrow else result

    _flush_together(what := f"reduce({op})")
    backend.map_leaves(collect, value)
    if len(shapes := tally(what, tuple(sorted((path, leaf.shape) for path, leaf in leaves.items())))) > 1:
        (ours, _), (theirs, rank), *_ = shapes.items()
        raise TpunbError(f"reduce() needs one structure, but rank 0 gave {dict(ours)} and rank {rank} {dict(theirs)}.")
    # Rank 0 alone gets every value, or the traffic would grow with the square of the ranks.
    everyone = _gather(what, leaves, kind="collect")
    combined = {path: combine([given[path] for given in everyone]) for path in leaves} if everyone else None
    results = Peers(what).broadcast(combined)

    def restore(path: str, leaf: Any) -> Any:
        return np.asarray(results[path]).item() if type(leaf) in (bool, int, float, complex) else results[path]

    return backend.map_leaves(restore, value)
