"""Arrays that are unreduced: each device holds a term, and the array's value is the sum of the terms."""

from __future__ import annotations

import numpy as np

from tpunb.arrays.layout import Index


def as_term(term: int, index: Index, values: np.ndarray) -> tuple[Index, np.ndarray]:
    """A piece of one term, as a piece of an array that has all the terms along a further, first dimension."""
    return (slice(term, term + 1), *index), values[None]


def total(terms: np.ndarray, reduction: str) -> np.ndarray:
    """Combines the terms along the first dimension. `reduction` is "sum", "max" or "min"."""
    is_narrow_float = "float" in terms.dtype.name and terms.dtype.itemsize < 4  # which would round at each addition
    with np.errstate(all="ignore"):
        combined = getattr(np, reduction)(terms.astype(np.float32) if is_narrow_float else terms, axis=0)
        return np.asarray(combined).astype(terms.dtype)
