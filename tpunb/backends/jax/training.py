"""What a training loop needs from JAX."""

from __future__ import annotations

import math
import threading
from collections import deque
from typing import Any

import jax
import numpy as np

from tpunb.backends.jax import arrays, batches, steps
from tpunb.backends.jax.checkpoints.store import OrbaxStore
from tpunb.backends.training import CheckpointStore
from tpunb.model.errors import TpunbError


class _Reading:
    """A small array's copy. It is among `jax.live_arrays()`, so user code may delete it, and reading it then raises."""

    def __init__(self, array: Any) -> None:
        self._shape, self._dtype = array.shape, array.dtype
        if array.sharding.is_fully_replicated:
            shards: dict[tuple[Any, ...], Any] = {(): array.addressable_data(0)}
        else:
            shards = {_bounds(shard.index): shard.data for shard in array.addressable_shards}
        self._copies = {bounds: jax.device_put(data, may_alias=False) for bounds, data in shards.items()}
        if sum(copy.size for copy in self._copies.values()) < array.size:
            raise TpunbError("It is sharded across hosts, so no host has all of it. Replicate it in the step.")

    def is_ready(self) -> bool:
        return all(arrays.readiness(copy) is not False for copy in self._copies.values())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        whole = np.empty(self._shape, self._dtype)
        for bounds, copy in self._copies.items():
            whole[tuple(slice(start, stop) for start, stop in bounds)] = np.asarray(copy)
        return whole


def _bounds(index: tuple[slice, ...]) -> tuple[Any, ...]:
    return tuple((part.start, part.stop) for part in index)


class JaxTraining:
    stage_batches = staticmethod(batches.stage_batches)

    def __init__(self) -> None:
        self._compiled, self._thread = 0.0, threading.get_ident()
        self._spans: deque[tuple[float, float]] = deque(maxlen=10_000)
        jax.monitoring.register_event_time_span_listener(self._on_span)

    def checkpoint_store(self, directory: str) -> CheckpointStore:
        return OrbaxStore(directory)

    def read_later(self, array: Any) -> Any:
        array = arrays.contents(array)
        if not arrays.is_array(array) and isinstance(array, jax.core.Tracer):
            raise TpunbError("report() was given a tracer. Return the value from the jitted function, and report that.")
        if not arrays.is_array(array):  # another library's
            return array.item() if math.prod(array.shape) == 1 else np.array(array.tolist())
        return _Reading(array)

    def loop_launched_at(self) -> float | None:
        return steps.loop_launched_at

    def compile_seconds(self) -> float:
        return self._compiled

    def _on_span(self, event: str, start: float, end: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/") and threading.get_ident() == self._thread:
            while self._spans and self._spans[-1][0] >= start:  # traces nest, and end before their parents
                self._compiled -= self._spans.pop()[1]
            self._spans.append((start, end - start))
            self._compiled += end - start
