"""`tpunb.report_steps`, for the steps that one program makes, as in a `lax.scan`."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpunb.model.errors import TpunbError
from tpunb.run_log.entries import MAX_STEP
from tpunb.runtime.context import require_runtime
from tpunb.training import media
from tpunb.training.loop import recorder_or_warn


def report_steps(first: int, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Records vectors as the metrics of that many steps, such as those inside one `jax.lax.scan`.

    Vectors on a device are read later, so the loop doesn't wait for them. From the first call on, the run counts these
    steps and no others, and the steps of one call share the time since the call before. You can also call it from
    `jax.debug.callback`. Outside a run this warns and records nothing.

    Args:
        first: The number of the step that each vector begins with. If it is on a device, the call waits for it.
        metrics: Metrics by name, for names that can't be keywords.
        **more: Metrics by name. Each is a vector of real numbers, or a dict of such vectors. All have the same length,
            and a scalar counts as a vector of one.

    Raises:
        TpunbError: `first` is not a whole number, or a metric is no such vector, or is sharded across hosts.

    Example:
        for first in range(0, 10_000, 100):
            state, losses = hundred_steps(state)
            tpunb.report_steps(first, loss=losses)
    """
    runtime = require_runtime("report_steps()")
    if (recorder := recorder_or_warn(runtime, "report_steps")) is None:
        return
    if not isinstance(metrics, Mapping | None):
        raise TpunbError("report_steps() needs a name for each vector, as in report_steps(first, loss=losses).")
    vectors = media.named({**(metrics or {}), **more})
    if any("Tracer" in type(value).__name__ for value in (first, *vectors.values())):
        raise TpunbError(
            "report_steps() was given a tracer. Return the values from the jitted function and report those, or "
            "use jax.debug.callback(tpunb.report_steps, first, loss=loss)."
        )
    start = _whole_number(first)
    vectors = {name: _as_vector(name, value) for name, value in vectors.items()}
    lengths = {name: vector.shape[0] if vector.shape else 1 for name, vector in vectors.items()}
    if len(set(lengths.values())) != 1:
        given = ", ".join(f"{name} has {length:,}" for name, length in lengths.items()) or "it was given none"
        raise TpunbError(f"report_steps() needs vectors with one number for each step, but {given}.")
    steps = range(start, start + max(lengths.values()))
    # In a callback the values are there already, and a launch could wait for the very program that has called it.
    is_own_code = runtime.guard.state is not None and not runtime.is_in_framework(sys._getframe())
    copies = {
        name: recorder.take_vector(name, vector if is_own_code else np.asarray(vector))
        for name, vector in vectors.items()
    }
    if steps:
        compiled = runtime.backend.training.compile_seconds() - runtime.compiled_while_held
        recorder.record_stretch(steps, copies, runtime.guard.waited, compiled, is_queued=is_own_code)


def _whole_number(first: Any) -> int:
    try:
        if abs(number := operator.index(first)) <= MAX_STEP // 2:
            return number
    except TypeError:
        pass
    raise TpunbError(f"report_steps() takes the first step's number, which must be a whole number, not {first!r}.")


def _as_vector(name: str, value: Any) -> Any:
    try:
        vector = value if hasattr(value, "shape") else np.asarray(value)
    except ValueError:  # rows of different lengths
        vector = np.asarray(None)
    if len(vector.shape) > 1:
        raise TpunbError(
            f"The metric {name!r} has shape {list(vector.shape)}. Give one number for each step, such as the mean "
            "over its other axes."
        )
    return vector
