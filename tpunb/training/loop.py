"""`steps()` and `report()`."""

from __future__ import annotations

import contextlib
import itertools
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Boundary, Offer
from tpunb.model.errors import TpunbError
from tpunb.model.units import count_of
from tpunb.process.frames import call_site
from tpunb.runtime.context import Runtime, require_runtime

_preempted = threading.Event()


def report(metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Records numbers for the current step. A device scalar is read later, so the loop doesn't wait for it."""
    runtime = require_runtime("report()")
    if recorder := runtime.own_recorder:
        recorder.report({**(metrics or {}), **more})
    elif (activation := runtime.guard.activation) and not activation.warned:
        activation.warned = True
        print("tpunb.report() records nothing outside a run. Use %%tpu_train.", file=sys.stderr)


def steps(start: int | None, stop: int | None | Any = ..., /) -> Iterator[int]:
    """As `range(stop)` or `range(start, stop)`; with a `stop` of None it has no end.

    Between two steps all hosts meet. That is where they stop, and where cells run beside a background run.
    """
    runtime = require_runtime("steps()")
    first, end = (0, start) if stop is ... else (start, stop)
    if not hasattr(first, "__index__") or not (end is None or hasattr(end, "__index__")):
        raise TpunbError(f"steps() takes whole numbers, not {first!r} and {end!r}. Convert them with int().")
    return _loop(runtime, int(first or 0), None if end is None else int(end))


def _loop(runtime: Runtime, start: int, stop: int | None) -> Iterator[int]:
    activation, guard, backend = runtime.own_thread("steps()"), runtime.guard, runtime.backend
    # Only a run's outermost loop is its progress.
    recorder = runtime.recorder if activation.request.is_run and not activation.step_loops else None
    if recorder and not activation.loop_was_stopped:
        recorder.write({"type": "loop", "start": start, "stop": stop})
    numbers: Iterable[int] = itertools.count(start) if stop is None else range(start, stop)
    activation.step_loops += 1
    try:
        with _preemption_notices():
            goes_on = _meet(runtime, activation, start, stop)[0]
            if not goes_on and activation.step_loops == 1 and activation.loop_was_stopped:
                guard.interrupts.stop()  # or a loop over epochs would go round without steps
            for step in numbers if goes_on else ():
                began, waited, compiled = time.perf_counter(), guard.waited, backend.compile_seconds()
                if recorder:
                    recorder.step, recorder.urgent = step, False
                aside = waited_aside = compiling = 0.0
                try:
                    yield step
                    activation.step_seconds = time.perf_counter() - began
                    compiling = backend.compile_seconds() - compiled
                    goes_on, aside, waited_aside, compiled_by_then = _meet(runtime, activation, step + 1, stop)
                    compiling = compiled_by_then - compiled
                finally:
                    if recorder:
                        seconds = time.perf_counter() - began - aside
                        recorder.time_step(step, seconds, guard.waited - waited - waited_aside, compiling)
                if not goes_on:
                    break
            activation.loop_was_stopped |= not goes_on
    finally:
        activation.step_loops -= 1


def _meet(runtime: Runtime, activation: RequestState, step: int, stop: int | None) -> tuple[bool, float, float, float]:
    """Returns whether to go on; the time that went on other cells, in all and in waiting; and the compile clock."""
    guard, request = runtime.guard, activation.request
    site = call_site() if request.guard else ()
    what = "the end of steps()" if step == stop else f"step {step}"
    first_met: tuple[float, float, float] | None = None
    while True:
        readings = runtime.backend.readings
        described = f"{what}, with {count_of(readings, 'device value')} reported" if readings else what
        offer = Offer("step", request.ranks, (step, readings), site, described, _preempted.is_set())
        runtime.backend.readings = 0  # or a refusal would repeat in the next loop
        boundary = Boundary(*guard.agree(activation, offer))
        runtime.backend.flush()
        first_met = first_met or (time.perf_counter(), guard.waited, runtime.backend.compile_seconds())
        if boundary.preempted:
            _preempted.clear()
            runtime.note(f"A preemption notice came before step {step}.")
        for checkpoints in activation.checkpoints:
            checkpoints.at_boundary(boundary.preempted)
        if boundary.serving is None:
            return not boundary.end, time.perf_counter() - first_met[0], guard.waited - first_met[1], first_met[2]
        if not boundary.serving or runtime.rank in boundary.serving:
            runtime.serve()


def listen_for_preemption() -> Any:
    return signal.signal(signal.SIGTERM, lambda *_: _preempted.set())


@contextlib.contextmanager
def _preemption_notices() -> Iterator[None]:
    """SIGTERM is a notice only while there is a next boundary to act on it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = listen_for_preemption()
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():  # the collector may close a loop elsewhere
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
