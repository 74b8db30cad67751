"""Which names and values a metric may have, and how its values become plain numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tpunb.model.errors import TpunbError

RESERVED = ("host", "rank", "time")


def metric_name(name: str) -> str:
    """For a name that the user can't choose."""
    return f"{name}_" if name in (*RESERVED, "step") else name


def check_name(name: Any, reserved: tuple[str, ...]) -> None:
    if name in reserved or not isinstance(name, str):
        raise TpunbError(f"A metric can't be called {name!r}. Use a name other than {', '.join(reserved)}.")


def are_ready(values: dict[str, Any]) -> bool:
    return all(value.is_ready() for value in values.values() if hasattr(value, "is_ready"))


def by_step(steps: int | range, values: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Waits for a report's values, and gives them as JSON can hold them."""
    if isinstance(steps, int):
        yield steps, {name: as_plain(value) for name, value in values.items()}
        return
    columns = []
    for vector in values.values():
        try:
            numbers = np.asarray(vector).reshape(-1)
            columns.append((numbers if numbers.dtype.kind in "biu" else numbers.astype(float)).tolist())
        except (RuntimeError, TypeError):  # as in `as_plain`
            columns.append([None] * len(steps))
    for step, *row in zip(steps, *columns):
        yield step, dict(zip(values, row))


def is_not_real(dtype: Any) -> bool:
    """Whether a NumPy, JAX or torch dtype is one that a run's log can't hold."""
    is_record = getattr(dtype, "names", None) is not None or str(dtype).startswith("|V")
    return dtype is None or is_record or "complex" in str(dtype) or getattr(dtype, "kind", "f") in "OMmS"


def as_number(array: Any) -> Any:
    value = array.item()
    return float(value) if isinstance(value, np.floating) else value  # a long double's item is a long double


def as_plain(value: Any) -> Any:
    if not hasattr(value, "is_ready"):
        return value
    try:
        return as_number(np.asarray(value))
    except (RuntimeError, TypeError):  # its program failed, which the loop itself will find; or it is a PRNG key
        return None
