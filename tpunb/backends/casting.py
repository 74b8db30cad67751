"""How a restored array takes its template's dtype: a float may be rounded, and nothing else may change."""

from __future__ import annotations

import warnings

import numpy as np

from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError

_CHUNK = 1 << 20  # values are compared this many at a time, as that takes up to 16 bytes for each


def loss_in_cast(name: str, values: np.ndarray, dtype: np.dtype) -> str:
    """Says which of `values` that dtype can't hold, and what to do. It is empty if there is none."""
    flat = values.reshape(-1)
    for start in range(0, 0 if values.dtype == dtype else flat.size, _CHUNK):
        saved = flat[start : start + _CHUNK]
        became = cast(saved, dtype)
        if (lost := np.flatnonzero(~_is_kept(saved, became))).size:
            return (
                f"{name} was saved with the value {saved[lost[0]].item()!r}, which would become "
                f"{became[lost[0]].item()!r} as {dtype}. Give it a type that holds that value, such as the saved "
                f"{values.dtype}"
            )
    return ""


def refuse_loss(peers: Peers, loss: str) -> None:
    """Raises on all ranks if `loss_in_cast` has found something on any. Each has seen only its own shards."""
    if first := next(filter(None, peers.tally(loss)), ""):
        raise TpunbError(f"Nothing was restored, as {first}.")


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As `astype`, without its warnings."""
    with warnings.catch_warnings(action="ignore"):
        is_direct = np.can_cast(values.dtype, dtype, "unsafe")  # not all of ml_dtypes' types know each other
        return (values if is_direct else _widened(values)).astype(dtype, copy=False)


def _is_whole(dtype: np.dtype) -> bool:
    return "int" in dtype.name or dtype.kind == "b"  # the `kind` of int4 is that of bfloat16


def _widened(values: np.ndarray) -> np.ndarray:
    if _is_whole(values.dtype):
        return values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _is_kept(saved: np.ndarray, became: np.ndarray) -> np.ndarray:
    before, after = _widened(saved), _widened(became)
    if _is_whole(saved.dtype) or _is_whole(became.dtype):
        # A comparison of an integer with a float rounds the integer, which the way back shows.
        return (before == after) & (cast(after, before.dtype) == before)
    is_same = (before == after) | np.isnan(before) & np.isnan(after)
    is_rounded = is_same | np.isfinite(before) & np.isfinite(after)
    return is_rounded if became.dtype.kind == "c" else is_rounded & (before.imag == 0)
