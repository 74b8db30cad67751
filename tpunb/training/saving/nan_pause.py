"""Pauses a run at a metric that is not finite, for `--stop-on-nan`.

Perhaps only one rank reports that metric. So inside `tpunb.steps` the ranks finish the step and pause together, where
each of them can take back an earlier state.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from tpunb.runtime.context import Runtime
from tpunb.training import exchanges


def arm(runtime: Runtime, tell: Callable[[int, str, float], None]) -> None:
    """`tell` gives the controller the metric's step, name and value, and the controller then holds all ranks."""
    recorder = runtime.recorder
    assert recorder

    def notice(step: int, name: str, value: float, is_printed: bool) -> None:
        state = runtime.guard.state
        if state and state.loops and not state.is_nested:
            recorder.pause_for_nan = recorder.pause_for_nan or (lambda: tell(step, name, value))
        elif state and is_printed:  # the stream may be locked just now, and cells need it in the pause
            state.at_next_line = lambda: _stay(runtime)
            runtime.guard.interrupts.watch_frames()
            tell(step, name, value)
        elif runtime.is_in_framework(sys._getframe()):  # a callback, whose program must end before any cell can run
            if running := runtime.guard.interrupts.state:
                running.at_next_line = lambda: _stay(runtime)
            if state:
                runtime.guard.interrupts.watch_frames()
            tell(step, name, value)
        else:
            tell(step, name, value)
            _stay(runtime)

    recorder.on_not_finite = notice


def is_coming(runtime: Runtime) -> bool:
    """Whether the run will pause at the end of this step. All ranks must ask."""
    recorder = runtime.own_recorder
    if not (recorder and recorder.on_not_finite):
        return False
    return True in exchanges.tally("the check for NaNs", recorder.pause_for_nan is not None)


def pause_if_due(runtime: Runtime) -> bool:
    """Pauses between two steps, if the last one had such a metric. Returns whether it did. All ranks must call it."""
    recorder = runtime.recorder
    assert recorder
    recorder.check_reports()
    if not is_coming(runtime):
        return False
    recorder.flush()  # so that the dashboard has the steps up to here
    tell, recorder.pause_for_nan = recorder.pause_for_nan, None
    if tell:
        tell()
    _stay(runtime)
    return True


def _stay(runtime: Runtime) -> None:
    """This rank stays where it is, if the metric came from the loop's own thread."""
    if (state := runtime.guard.state) and not state.is_nested:
        runtime.guard.offer(state, is_breakpoint=True)
