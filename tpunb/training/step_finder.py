"""Recognises the step of any code: of the programs that it launches again and again, the one that trains."""

from __future__ import annotations

import contextlib
import heapq
import linecache
import math
import sys
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tpunb.backends.capabilities import Launched
from tpunb.guard.request_state import RequestState
from tpunb.process import frames
from tpunb.runtime.context import Runtime
from tpunb.runtime.recorder import Recorder, Timing
from tpunb.runtime.timing.device_clock import Moment
from tpunb.runtime.weights.finding import LatestStep
from tpunb.training.clocks import Clocks

frames.never_interrupt(__file__)
# A program may run several times in each step. So it must run this often by itself to displace the user's step, or to
# be taken for the step of the next phase.
_LAUNCHES_ALONE = 20
# A program that trains nothing may be an evaluation before the first step. So it counts only after this long.
_DOUBT_SECONDS = 10.0
_OUTPUTS_FOLLOWED = 16


@contextlib.contextmanager
def finding_steps(runtime: Runtime) -> Iterator[None]:
    """Surrounds a request's own code, and keeps `runtime.latest_step` up to date."""
    outer, runtime.latest_step = runtime.latest_step, LatestStep()
    finder = _StepFinder(runtime)
    try:
        with runtime.backend.scripts.watching(finder.on_launch):
            yield
    finally:
        runtime.latest_step = outer
        finder.close()


@dataclass(eq=False)
class _Candidate:
    key: Hashable  # of its first program; those of later phases join it
    program: Launched
    ended: Clocks | None = None  # when its latest launch returned
    first_at: float = 0.0
    timings: deque[tuple[int, Timing]] = field(default_factory=deque)  # those that the run's log doesn't have
    count: int = 0
    since_vote: int = 0  # its launches since the latest vote of all ranks, or the start of the statement
    voted: tuple[int, int] = (0, 0)
    since_step: int = 0  # its launches since the present step's latest
    steps_seen: int = 0  # the present step's count at that time
    was_displaced: bool = False
    output_count: int = 0
    followed: Sequence[int] = ()  # the places of the outputs by which its weights are recognised

    @property
    def is_young(self) -> bool:
        """Whether its launches are still kept, in case it displaces the step."""
        return self.count <= _LAUNCHES_ALONE

    def note_launch(self, state: RequestState, step: _Candidate | None) -> None:
        if step:
            self.since_step, self.steps_seen = self.since_step + 1 if self.steps_seen == step.count else 1, step.count
        earlier, self.voted = self.voted, (state.statement, state.common_votes)
        self.count, self.since_vote = self.count + 1, self.since_vote + 1 if earlier == self.voted else 1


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
        self._counted: _Candidate | None = None  # the step, once the run's log has it
        self._recorder = runtime.own_recorder
        self._tracker = runtime.tracker if self._recorder else None
        self._latest = Clocks.read(runtime, self._recorder is not None)  # when any launch last returned
        self._votes = 0  # how many had passed by then
        self._evaluations: list[tuple[Moment, Moment]] = []  # since the latest step, each from its start to its end
        self._is_evaluating = False
        self._judged: tuple[int, _Candidate | None] | None = None  # the statement and the step that were looked at
        self._is_librarys_loop = self._may_break = False

    def on_launch(self, program: Launched, outputs: Sequence[Any]) -> None:
        state, earlier_step = self._state, self._step
        if self._runtime.guard.state is not state or state.bars_launches:
            return
        if not (candidate := self._candidates.get(program.key)):
            candidate = self._candidates[program.key] = _Candidate(program.key, program)
        is_late = earlier_step and not earlier_step.is_young and candidate.count == 1  # so it is no part of each round
        if (is_late or candidate.since_step >= _LAUNCHES_ALONE) and self._is_next_phase(candidate):
            candidate = self._join_step(candidate)
        if candidate.program.key != program.key:
            candidate.program = program
        candidate.note_launch(state, earlier_step)
        if candidate.count > 1 and candidate is not earlier_step and self._is_better(candidate):
            self._step = candidate
            if earlier_step:
                earlier_step.was_displaced = True
        step, gave = self._step, self._gave
        if is_leading := candidate is step or not (step or (gave.program and _outranks(gave.program, program))):
            gave.program, gave.count, gave.known = program, candidate.count, []
            if len(outputs) != candidate.output_count:
                candidate.output_count, candidate.followed = len(outputs), _choose_outputs(outputs)
            gave.outputs = [weakref.ref(outputs[place]) for place in candidate.followed]
        # A script may launch hundreds of small programs in each step, which need no fence each.
        may_be_the_step = is_leading or step is None or not _outranks(step.program, program)
        may_be_the_step = may_be_the_step or (candidate.is_young and self._is_next_phase(candidate))
        is_evaluation = step is not None and _evaluates(program, step.program)
        if self._recorder and not state.steps_begun:  # unless the loop marks its steps itself
            self._time(self._recorder, candidate, may_be_the_step, is_evaluation)
        if self._tracker and is_evaluation:
            self._tracker.before_evaluation()
        elif self._tracker and (is_leading or (may_be_the_step and program.trains and candidate.is_young)):
            self._tracker.after_launch(candidate.key, candidate.count - 1, outputs)
        has_voted, self._votes = self._votes != state.common_votes, state.common_votes
        if is_leading and not state.steps_begun:
            self._mark_place(candidate, has_voted)

    def _mark_place(self, candidate: _Candidate, has_voted: bool) -> None:
        state = self._state
        if (state.statement, self._step) != self._judged:
            self._judge_callers()
        state.steps_since_vote = candidate.since_vote
        state.goes_alone &= not has_voted  # which has brought the ranks together again
        state.keeps_pace = self._may_break and candidate.program.trains and not (has_voted or state.goes_alone)
        is_wanted = self._recorder or self._is_librarys_loop or state.boundary_wanted
        if state.keeps_pace or (candidate is self._step and is_wanted):
            self._runtime.guard.interrupts.after_step(state)

    def _judge_callers(self) -> None:
        """An interrupt finds the loops of a cell by itself, and needs a step only to find those of a library."""
        runtime, state = self._runtime, self._state
        self._judged = state.statement, self._step
        callers = runtime.guard.interrupts.callers(sys._getframe())
        looping = [frame.f_code.co_filename for frame in callers if frames.is_in_loop(frame)]
        self._is_librarys_loop = bool(looping) and not any(map(frames.is_user_file, looping))
        files = filter(frames.is_user_file, {frame.f_code.co_filename for frame in callers})
        stops_on_nan = self._recorder and self._recorder.on_not_finite
        may_break = stops_on_nan or (state.is_attended and not state.is_nested and any(map(_has_breakpoint, files)))
        self._may_break = bool(may_break and looping) and len(state.ranks or runtime.hosts) > 1

    def _time(self, recorder: Recorder, candidate: _Candidate, may_be_the_step: bool, is_evaluation: bool) -> None:
        began_at = recorder.clock.read(counts_queue=False) if is_evaluation and not self._is_evaluating else None
        now = Clocks.read(self._runtime, counts_queue=may_be_the_step or is_evaluation or candidate.count == 1)
        if is_evaluation and now.devices:  # those in a row count as one, with all that is between them
            self._evaluations.append((began_at or self._evaluations.pop()[0], now.devices))
        is_training = candidate is self._step or candidate.program.learns
        self._is_evaluating = is_evaluation or (self._is_evaluating and not is_training)
        before, self._latest = self._latest, now
        began, candidate.ended = candidate.ended, now
        timing = now.since(began or before)
        if candidate is self._step:
            timing, self._evaluations = timing._replace(evaluations=self._evaluations), []
            self._state.step_seconds = now.wall - (began or before).wall
        if candidate is self._step or not began or (may_be_the_step and candidate.is_young):
            candidate.timings.append((candidate.count - 1, timing))
        candidate.first_at = candidate.first_at or now.wall
        if candidate is self._step and (candidate.program.trains or now.wall - candidate.first_at > _DOUBT_SECONDS):
            self._count(recorder, candidate)

    def _count(self, recorder: Recorder, step: _Candidate) -> None:
        if step is not self._counted:
            earlier, self._counted = self._counted, step
            recorder.begin_steps_anew()
            if self._tracker:
                self._tracker.choose(step.key, counts_anew=bool(earlier and earlier.count != step.count))
        while step.timings:
            recorder.time_step(*step.timings.popleft())

    def close(self) -> None:
        if self._recorder and self._step and not self._state.steps_begun:
            self._count(self._recorder, self._step)

    def _is_next_phase(self, candidate: _Candidate) -> bool:
        """Whether it may go on with the training, as in fine-tuning: it learns too, and the step has not run since."""
        if (step := self._step) is None or candidate is step or candidate.was_displaced:
            return False
        return candidate.steps_seen == step.count and _learn_alike(candidate.program, step.program)

    def _join_step(self, phase: _Candidate) -> _Candidate:
        """Its launches count as the step's from now on, and so do those since the step's latest."""
        step = self._step
        assert step
        first = phase.count - phase.since_step
        shift = step.count - first
        step.timings += [(number + shift, timing) for number, timing in phase.timings if number >= first]
        step.count, step.ended, self._candidates[phase.key] = step.count + phase.since_step, phase.ended, step
        step.since_vote, step.voted, self._evaluations = phase.since_vote, phase.voted, []
        if self._tracker:
            self._tracker.join_step(phase.key, first, shift)
        return step

    def _is_better(self, candidate: _Candidate) -> bool:
        if (step := self._step) is None:
            return True
        new, old = candidate.program, step.program
        if not step.is_young and _learn_alike(new, old):  # what has been counted stays
            return False
        if candidate.was_displaced or (verdict := _by_kind(new, old)) is False:
            return False
        if verdict or new.is_users == old.is_users:
            return _outranks(new, old)
        if new.is_users:  # it must be in the same class, or it is only a helper beside a library's step
            return 2 * new.weight[0] >= old.weight[0]
        return candidate.since_step >= _LAUNCHES_ALONE and _outranks(new, old)


def _by_kind(one: Launched, other: Launched) -> bool | None:
    """Whether the first is the likelier step, if that is clear from what the two do."""
    if one.trains != other.trains:
        return one.trains
    if one.learns != other.learns and not (_updates(one, other) or _updates(other, one)):
        return one.learns
    return None


def _learn_alike(one: Launched, other: Launched) -> bool:
    return one.learns and other.learns and bool(one.state) and one.gives_gradients == other.gives_gradients


def _updates(update: Launched, gradient: Launched) -> bool:
    """Whether the first applies what the second computes. An average of the weights carries no more than the step."""
    is_alike = gradient.learns and not update.learns and gradient.state and gradient.state[0] in update.state
    return bool(is_alike) and update.weight[0] + gradient.gives_gradients > gradient.weight[0]


def _outranks(one: Launched, other: Launched) -> bool:
    if (verdict := _by_kind(one, other)) is not None:
        return verdict
    return other.learns if one.learns != other.learns else one.weight > other.weight


def _evaluates(program: Launched, step: Launched) -> bool:
    """Whether it only reads the step's weights."""
    return step.trains and not program.trains and bool(step.state) and step.state[0] in program.takes


def _has_breakpoint(filename: str) -> bool:
    return any("breakpoint(" in line.partition("#")[0] for line in linecache.getlines(filename))
