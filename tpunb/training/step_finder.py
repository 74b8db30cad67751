"""Recognises the step of any code: of the programs that it launches again and again, the one with the most state."""

from __future__ import annotations

import contextlib
import heapq
import math
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tpunb.backends.capabilities import Launched
from tpunb.process import frames
from tpunb.runtime.context import Runtime
from tpunb.runtime.recorder import Recorder, Timing
from tpunb.runtime.weights.finding import LatestStep
from tpunb.training.clocks import Clocks

frames.never_interrupt(__file__)
# A library's program may run several times in each step. So it must run this often by itself to displace the user's.
_LAUNCHES_ALONE = 20
_OUTPUTS_FOLLOWED = 16


@contextlib.contextmanager
def finding_steps(runtime: Runtime) -> Iterator[None]:
    """Surrounds a request's own code, and keeps `runtime.latest_step` up to date."""
    outer, runtime.latest_step = runtime.latest_step, LatestStep()
    try:
        with runtime.backend.scripts.watching(_StepFinder(runtime).on_launch):
            yield
    finally:
        runtime.latest_step = outer


@dataclass(eq=False)
class _Candidate:
    program: Launched
    ended: Clocks | None = None  # when its latest launch returned
    first: Timing | None = None  # how long its first launch took, with the compilation
    count: int = 0
    since_step: int = 1  # its launches since the present step's latest
    steps_seen: int = 0  # the present step's count at that time
    was_displaced: bool = False
    output_count: int = 0
    followed: Sequence[int] = ()  # the places of the outputs by which its weights are recognised


def _choose_outputs(outputs: Sequence[Any]) -> list[int]:
    """Following each of a thousand would slow a launch. A variable has many of them, or else large ones."""
    places = range(len(outputs))
    largest = heapq.nlargest(_OUTPUTS_FOLLOWED, places, key=lambda place: math.prod(outputs[place].shape))
    return sorted({*largest, *places[:: len(places) // _OUTPUTS_FOLLOWED + 1]})


class _StepFinder:
    """A step lasts from when the devices finish one launch of that program until they finish the next."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._state, self._gave = runtime, runtime.own_thread("steps"), runtime.latest_step
        self._candidates: dict[Hashable, _Candidate] = {}
        self._step: _Candidate | None = None
        self._recorder = runtime.own_recorder
        self._latest = Clocks.read(runtime, self._recorder is not None)  # when any launch last returned
        self._judged: tuple[int, _Candidate | None] | None = None  # the statement and the step that were looked at

    def on_launch(self, program: Launched, outputs: Sequence[Any]) -> None:
        state, earlier_step = self._state, self._step
        if self._runtime.guard.state is not state:
            return
        may_be_the_step = self._may_be_the_step(program)
        candidate = self._candidates.get(program.key) or self._candidates.setdefault(program.key, _Candidate(program))
        candidate.count += 1
        if candidate.count > 1 and candidate is not earlier_step and self._is_better(candidate):
            self._step = candidate
            if earlier_step:
                earlier_step.was_displaced = True
        gave = self._gave
        if candidate is self._step or not (self._step or (gave.program and gave.program.weight > program.weight)):
            gave.program, gave.count, gave.known = program, candidate.count, []
            if len(outputs) != candidate.output_count:
                candidate.output_count, candidate.followed = len(outputs), _choose_outputs(outputs)
            gave.outputs = [weakref.ref(outputs[place]) for place in candidate.followed]
        if state.steps_begun:  # the loop marks its steps itself
            return
        if self._recorder:
            self._time(self._recorder, candidate, may_be_the_step, is_new=self._step is not earlier_step)
        if candidate is self._step and (self._recorder or self._is_librarys_loop()):
            self._runtime.guard.interrupts.after_step(state)

    def _time(self, recorder: Recorder, candidate: _Candidate, may_be_the_step: bool, is_new: bool) -> None:
        now = Clocks.read(self._runtime, counts_queue=may_be_the_step)
        before, self._latest = self._latest, now
        began, candidate.ended = candidate.ended, now
        if began is None:
            candidate.first = now.since(before)
        elif candidate is self._step:
            if is_new:
                recorder.begin_steps_anew()
            if candidate.count == 2 and candidate.first:
                recorder.time_step(0, candidate.first)
            recorder.time_step(candidate.count - 1, now.since(began))
            self._state.step_seconds = now.wall - began.wall

    def _is_librarys_loop(self) -> bool:
        """An interrupt finds the loops of a cell by itself, and needs a step only to find those of a library."""
        state = self._state
        if (state.statement, self._step) == self._judged:
            return state.stepped_at is not None
        self._judged = state.statement, self._step
        looping = [
            frame for frame in self._runtime.guard.interrupts.callers(sys._getframe()) if frames.is_in_loop(frame)
        ]
        return bool(looping) and not any(frames.is_user_file(frame.f_code.co_filename) for frame in looping)

    def _may_be_the_step(self, program: Launched) -> bool:
        """A script may launch hundreds of small programs in each step, which need no fence each."""
        if self._step is None or program.key not in self._candidates:
            return True
        return program.key == self._step.program.key or program.weight > self._step.program.weight

    def _is_better(self, candidate: _Candidate) -> bool:
        if (step := self._step) is None:
            return True
        candidate.since_step = candidate.since_step + 1 if candidate.steps_seen == step.count else 1
        candidate.steps_seen = step.count
        new, old = candidate.program, step.program
        if candidate.was_displaced or new.is_users == old.is_users:
            return not candidate.was_displaced and new.weight > old.weight
        is_alone = candidate.since_step >= _LAUNCHES_ALONE
        if new.is_users:  # it must be in the same class, or it is only a helper beside a library's step
            return 2 * new.weight[0] >= old.weight[0]
        return is_alone and new.weight > old.weight
