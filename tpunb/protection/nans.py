"""Finds NaNs at the speed of memory."""

from __future__ import annotations

import numpy as np

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_AT_ONCE = 1 << 22


def has_nan(values: np.ndarray) -> bool:
    if not values.size or not ("float" in values.dtype.name or values.dtype.kind == "c"):
        return False
    flat = values.reshape(-1)
    if infinity := _INFINITY_BITS.get(values.dtype.name):  # NumPy would convert each number
        return bool(flat.view(np.int16).max() > infinity or flat.view(np.uint16).max() > 0x8000 | infinity)
    if values.dtype.name in ("float32", "float64"):
        return bool(np.isnan(flat.max()))
    return any(np.isnan(flat[start : start + _AT_ONCE]).any() for start in range(0, flat.size, _AT_ONCE))
