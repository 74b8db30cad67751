"""What a training loop needs from JAX."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import jax

from tpunb.backends.jax import arrays, batches
from tpunb.backends.jax.checkpoints.store import OrbaxStore
from tpunb.backends.training import CheckpointStore
from tpunb.model.errors import TpunbError


class _Reading:
    """A scalar's copy. It is among `jax.live_arrays()`, so user code may delete it, and reading it then raises."""

    def __init__(self, copy: Any) -> None:
        self._copy = copy

    def is_ready(self) -> bool:
        return arrays.readiness(self._copy) is not False

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self._copy.__array__(*args, **kwargs)


class JaxTraining:
    stage_batches = staticmethod(batches.stage_batches)

    def __init__(self) -> None:
        self._compiled, self._thread = 0.0, threading.get_ident()
        self._spans: deque[tuple[float, float]] = deque(maxlen=10_000)
        jax.monitoring.register_event_time_span_listener(self._on_span)

    def checkpoint_store(self, directory: str) -> CheckpointStore:
        return OrbaxStore(directory)

    def read_later(self, scalar: Any) -> Any:
        if not arrays.is_array(scalar) and isinstance(scalar, jax.core.Tracer):
            raise TpunbError("report() was given a tracer. Return the value from the jitted function, and report that.")
        if not arrays.is_array(scalar):  # another library's
            return scalar.item()
        return _Reading(jax.device_put(scalar.addressable_data(0), may_alias=False))

    def compile_seconds(self) -> float:
        return self._compiled

    def _on_span(self, event: str, start: float, end: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/") and threading.get_ident() == self._thread:
            while self._spans and self._spans[-1][0] >= start:  # traces nest, and end before their parents
                self._compiled -= self._spans.pop()[1]
            self._spans.append((start, end - start))
            self._compiled += end - start
