"""Collectives on Python values. They go through the guard, so a host that skips one causes an error."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpunb.guard.votes import ExchangeKind
from tpunb.model.errors import TpunbError
from tpunb.runtime.context import require_runtime
from tpunb.training.exchanges import Peers, flush_together, gather, tally

_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "avg": np.mean, "min": np.min, "max": np.max}


def barrier() -> None:
    """Waits until every rank has called it.

    Raises:
        DivergenceError: Some rank did not make the same call.

    Example:
        tpunb.barrier()
    """
    tally("barrier()", None)


def broadcast(obj: Any = None, src: int = 0) -> Any:
    """Gives one rank's Python value to every rank.

    Args:
        obj: The value. Only that of rank `src` is used.
        src: The rank whose value is sent.

    Returns:
        A copy of that value.

    Raises:
        DivergenceError: Some rank did not make the same call.
        TpunbError: There is no rank `src`, or the value can't be pickled.

    Example:
        seed = tpunb.broadcast(random.randrange(2**32))
    """
    runtime = require_runtime("broadcast()")
    if src not in range(len(runtime.hosts)):
        raise TpunbError(f"There is no rank {src!r} to broadcast from. Choose one from 0 to {len(runtime.hosts) - 1}.")
    flush_together(f"broadcast(src={src})")
    return gather(f"broadcast(src={src})", obj, src)[0]


def all_gather(obj: Any, sync_grads: bool = False) -> list[Any]:
    """Gives every rank's Python value to every rank.

    Args:
        obj: This rank's value.
        sync_grads: For a torch tensor, whether gradients flow back to each rank's own.

    Returns:
        The values, in the order of the ranks.

    Raises:
        DivergenceError: Some rank did not make the same call.
        TpunbError: The value can't be pickled.

    Example:
        counts = tpunb.all_gather(len(my_files))
    """
    what = "all_gather()"
    peers, gradients = Peers(what), require_runtime(what).backend.gradients
    if sync_grads and gradients is None:
        raise TpunbError("sync_grads is for torch tensors. In JAX, use jax.lax.all_gather inside shard_map.")
    gathered = gradients.gather_array(obj, sync_grads, peers) if gradients else None
    if gathered is not None:
        return gathered
    flush_together(what)
    return peers.all_gather(obj)


def reduce(value: Any, op: str = "sum") -> Any:
    """Combines numbers, arrays or pytrees of them over all ranks.

    Args:
        value: This rank's value. It must have the same structure and shapes on all ranks.
        op: One of `sum`, `mean`, `avg` (the same as `mean`), `min` and `max`.

    Returns:
        The combined value, on every rank. Arrays come back as NumPy arrays.

    Raises:
        DivergenceError: Some rank did not make the same call.
        TpunbError: The values differ in structure, hold something other than numbers, or already span the hosts.

    Example:
        totals = tpunb.reduce({"correct": correct, "seen": seen})
    """
    if op not in _REDUCTIONS:
        raise TpunbError(f"There is no reduction {op!r}. Use one of {', '.join(_REDUCTIONS)}.")
    what, arrays = f"reduce({op})", require_runtime("reduce()").backend.arrays
    leaves: dict[str, np.ndarray] = {}

    def collect(path: str, leaf: Any) -> None:
        if (array := arrays.as_array(leaf)) and not array.is_whole:
            raise TpunbError(
                f"reduce(): value{path} spans hosts, so it is already global. Reduce it with the framework."
            )
        leaves[path] = arrays.to_numpy(leaf)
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

    flush_together(what)
    arrays.map_leaves(collect, value)
    shapes = tally(what, tuple(sorted((path, leaf.shape) for path, leaf in leaves.items())))
    if len(shapes) > 1:
        (ours, _), (theirs, rank), *_ = shapes.items()
        raise TpunbError(f"reduce() needs one structure, but rank 0 gave {dict(ours)} and rank {rank} {dict(theirs)}.")
    # Rank 0 alone gets every value, or the traffic would grow with the square of the ranks.
    everyone = gather(what, leaves, kind=ExchangeKind.COLLECT)
    combined = {path: combine([given[path] for given in everyone]) for path in leaves} if everyone else None
    results = Peers(what).broadcast(combined)

    def restore(path: str, leaf: Any) -> Any:
        return np.asarray(results[path]).item() if type(leaf) in (bool, int, float, complex) else results[path]

    return arrays.map_leaves(restore, value)
