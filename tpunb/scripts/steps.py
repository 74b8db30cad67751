"""Recognises a script's step: of the programs that it launches again and again, the one with the most state."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from tpunb.backends.capabilities import Launched
from tpunb.process.frames import never_interrupt
from tpunb.runtime.context import Runtime
from tpunb.runtime.recorder import Timing
from tpunb.training.clocks import Clocks

never_interrupt(__file__)
# A library's program may run several times in each step. So it must run this often by itself to displace the user's.
_LAUNCHES_ALONE = 20


@dataclass
class _Candidate:
    program: Launched
    ended: Clocks  # when its latest launch returned
    first: Timing  # how long its first launch took, with the compilation
    count: int = 1
    since_step: int = 1  # its launches since the present step's latest
    steps_seen: int = 0  # the present step's count at that time
    was_displaced: bool = False


class StepFinder:
    """A step lasts from when the devices finish one launch of that program until they finish the next."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._state = runtime, runtime.own_thread("run_script")
        self._candidates: dict[Hashable, _Candidate] = {}
        self._step: _Candidate | None = None
        self._latest = Clocks.read(runtime)  # when any launch last returned

    def on_launch(self, program: Launched) -> None:
        """The backend calls this after each launch, on any thread."""
        runtime, state = self._runtime, self._state
        if runtime.guard.state is not state or state.steps_begun or runtime.recorder is None:
            return
        now = Clocks.read(runtime, counts_queue=self._may_be_the_step(program))
        before, self._latest = self._latest, now
        if (candidate := self._candidates.get(program.key)) is None:
            self._candidates[program.key] = _Candidate(program, now, now.since(before))
            return
        began, candidate.ended = candidate.ended, now
        candidate.count += 1
        if candidate is not self._step and self._is_better(candidate):
            if self._step:
                self._step.was_displaced = True
            self._step = candidate
            runtime.recorder.begin_steps_anew()
            if candidate.count == 2:
                runtime.recorder.time_step(0, candidate.first)
        if candidate is self._step:
            runtime.recorder.time_step(candidate.count - 1, now.since(began))
            state.step_seconds = now.wall - began.wall
            runtime.guard.interrupts.after_step(state)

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
