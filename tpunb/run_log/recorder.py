"""Collects a run's reports and step times, and sends them on from a thread so that the loop never waits."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from tpunb.backends.protocol import Backend
from tpunb.model.errors import TpunbError

SEND_SECONDS = 0.25
_MEMORY_SECONDS = 3.0
RESERVED = ("host", "rank", "time")


class Recorder:
    def __init__(
        self, backend: Backend, rank: int, host: int, send: Callable[[dict[str, Any]], None], first_step: int
    ) -> None:
        self.step: int | None = None  # the latest of `steps()`
        self.urgent = False  # a checkpoint of this step is on its way, and must not get ahead of its reports
        self._backend, self._send, self._who = backend, send, {"host": host, "rank": rank}
        self._count, backend.readings = first_step, 0
        self._counted_before = backend.counters()
        self._reports: deque[tuple[int, float, dict[str, Any]]] = deque()
        self._timings: deque[tuple[int, float, float, float]] = deque()
        self._flushing = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._send_regularly, name="tpunb-reports", daemon=True).start()

    def write(self, entry: dict[str, Any]) -> None:
        self._send(entry | self._who)

    def report(self, metrics: dict[str, Any]) -> None:
        step = metrics.pop("step", self._count if self.step is None else self.step)
        if not hasattr(step, "__index__"):
            raise TpunbError(f"A report's step must be a whole number, not {step!r}. Leave it out inside steps().")
        values = {name: self._take(name, value) for name, value in metrics.items()}
        self._reports.append((int(step), time.time(), values))
        self._count += 1
        if self.urgent:
            self.flush()

    def _take(self, name: str, value: Any) -> Any:
        if name in RESERVED or not isinstance(name, str):
            raise TpunbError(f"A metric can't be called {name!r}. Use a name other than {', '.join(RESERVED)}.")
        if value is None or type(value) in (float, int, bool, str):
            return value
        shape = getattr(value, "shape", None)
        if shape is None or math.prod(shape) != 1 or getattr(value.dtype, "kind", "f") in "cOMmS":
            what = f"has shape {list(shape)}" if shape and math.prod(shape) != 1 else f"is a {type(value).__name__}"
            raise TpunbError(f"The metric {name!r} {what}. Report one real number, such as its mean.")
        return value.item() if isinstance(value, np.generic | np.ndarray) else self._backend.read_later(value)

    def time_step(self, step: int, seconds: float, waiting: float, compiling: float) -> None:
        self._timings.append((step, round(seconds, 6), round(waiting, 6), round(compiling, 6)))

    def flush(self, wait: bool = True) -> None:
        """Sends what was reported; without `wait`, only as far as the devices have got."""
        with self._flushing:
            batches: dict[tuple[str, ...], list[tuple]] = {}
            for _ in range(len(self._reports)):
                step, when, values = self._reports[0]
                if not (wait or all(value.is_ready() for value in values.values() if hasattr(value, "is_ready"))):
                    break
                batches.setdefault(tuple(values), []).append((step, round(when, 4), *map(_plain, values.values())))
                self._reports.popleft()
            for names, rows in batches.items():
                steps, times, *columns = zip(*rows)
                self.write({"type": "metrics", "step": steps, "time": times, "values": dict(zip(names, columns))})
            if timings := [self._timings.popleft() for _ in range(len(self._timings))]:
                self.write({"type": "steps", **dict(zip(("step", "seconds", "waiting", "compiling"), zip(*timings)))})

    def _send_regularly(self) -> None:
        measured = 0.0
        while not self._closed.wait(SEND_SECONDS):
            self.flush(wait=False)
            if time.monotonic() - measured > _MEMORY_SECONDS:
                measured = time.monotonic()
                self._measure_memory()

    def _measure_memory(self) -> None:
        usage = self._backend.usage()
        self.write({"type": "memory", "bytes": usage["device_bytes"], "capacity": usage.get("device_capacity")})
        if counters := self._backend.counters():
            counts = {name: count - self._counted_before.get(name, 0) for name, count in counters.items()}
            self.write({"type": "counters", "counts": {name: count for name, count in counts.items() if count}})

    def close(self, wait: bool = True) -> None:
        self._closed.set()
        self.flush(wait)
        self._measure_memory()


def _plain(value: Any) -> Any:
    if not hasattr(value, "is_ready"):
        return value
    try:
        return np.asarray(value).item()
    except RuntimeError:  # its program failed, which the loop itself will find
        return None
