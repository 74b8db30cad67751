"""`tpunb.steps` and `tpunb.report`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import EllipsisType, FrameType
from typing import Any

from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Boundary, Step
from tpunb.model.errors import TpunbError
from tpunb.model.stacks import Site
from tpunb.model.units import count_of
from tpunb.process import frames
from tpunb.run_log.entries import MAX_STEP
from tpunb.runtime.context import Runtime, require_runtime
from tpunb.runtime.recorder import Recorder
from tpunb.runtime.timing.rounds import Rounds
from tpunb.training import breaking, media, nesting, preemption
from tpunb.training.clocks import Clocks
from tpunb.training.saving import nan_pause


def report(metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Records metrics for the current step of a run.

    A scalar on a device is read later, so the loop doesn't wait for it. An image or a histogram is read at once.
    Outside a run this warns and records nothing.

    Args:
        metrics: Metrics by name, for names that can't be keywords.
        **more: Metrics by name. Each is a real number, an array with one element, a piece of text, None, a
            `tpunb.Image`, a `tpunb.Histogram`, or a dict of these, whose names are joined by `/`. A PIL image, a
            matplotlib figure and a uint8 array of shape [height, width, 3 or 4] count as images. The name `step` says
            which step the report belongs to; inside `tpunb.steps` that is known already.

    Raises:
        TpunbError: A value is none of those things, or a metric is called `host`, `rank` or `time`.

    Example:
        for step in tpunb.steps(1000):
            state, loss = train_step(state, next(batches))
            tpunb.report(loss=loss, norms={"embed": embed_norm, "head": head_norm})
    """
    runtime = require_runtime("report()")
    if recorder := recorder_or_warn(runtime, "report"):
        recorder.report(media.flatten({**(metrics or {}), **more}, runtime.backend.arrays))


def recorder_or_warn(runtime: Runtime, call: str) -> Recorder | None:
    state = runtime.guard.state
    if runtime.own_recorder is None and state and not state.warned_of_reports:
        state.warned_of_reports = True
        print(f"tpunb.{call}() records nothing outside a run. Use %%tpu_train.", file=sys.stderr)
    return runtime.own_recorder


def steps(start: int | None, stop: int | None | EllipsisType = ..., /) -> Iterator[int]:
    """Counts the steps of a training loop, as `range(stop)` or `range(start, stop)` does.

    Between two steps all hosts meet. That is where they stop for an interrupt, and where other cells run beside a
    background run. A later cell can go on with an iterator that an earlier one has left unfinished.

    Inside a loop over epochs, the steps that a run records count on from one epoch to the next, and Stop ends both
    loops.

    Args:
        start: The first step. If it is the only argument, it is `stop` instead, and the first step is 0.
        stop: The step before which the loop ends. With None the loop has no end.

    Returns:
        An iterator over the numbers of the steps.

    Raises:
        TpunbError: An argument is not a whole number.
        DivergenceError: The hosts did not all reach the same step.

    Example:
        state, start = checkpoints.restore(state)
        for step in tpunb.steps(start, 10_000):
            state = train_step(state, next(batches))
    """
    runtime = require_runtime("steps()")
    first, end = (0, start) if isinstance(stop, EllipsisType) else (start, stop)
    if not hasattr(first, "__index__") or not (end is None or hasattr(end, "__index__")):
        raise TpunbError(f"steps() takes whole numbers, not {first!r} and {end!r}. Convert them with int().")
    if max(abs(first or 0), abs(end or 0)) > MAX_STEP:
        raise TpunbError(f"steps() counts only as far as {MAX_STEP:,}. For a loop without an end, use steps(None).")
    # A library's loop reports under step numbers of its own, which must stay those of the timings.
    place = nesting.place() if frames.is_user_file(sys._getframe(1).f_code.co_filename) else None
    return _Steps(runtime, int(first or 0), None if end is None else int(end), frames.call_site(), place)


class _Steps:
    """The iterator of `steps`. It is not a generator, which an interrupt would end for good."""

    def __init__(self, runtime: Runtime, start: int, stop: int | None, site: Site, place: Hashable | None) -> None:
        self._runtime, self._next, self._stop = runtime, start, stop
        self._site, self._place = site, place
        self._is_over = self._is_meeting = self._was_held = False
        # While the loop is part of a request:
        self._state: RequestState | None = None
        self._recorder: Recorder | None = None
        self._rounds = Rounds()
        self._offset = 0  # what is added to a step's number where it is recorded
        self._handover: nesting.Handover | None = None
        self._stop_listening: Callable[[], None] | None = None
        self._step_began: Clocks | None = None  # until that step has been timed

    def __iter__(self) -> Iterator[int]:
        self.take_back_if_unused()
        return self if nesting.is_users_for_statement(sys._getframe(1)) else _Lent(self)

    def __len__(self) -> int:
        """The steps that are left, which tqdm takes for its total."""
        if self._stop is None:
            raise TypeError("These steps have no end, and so no length.")
        return 0 if self._is_over else max(0, self._stop - self._next)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> int:
        if self._is_over:
            raise StopIteration
        state = self._runtime.own_thread("steps()")
        if self._is_meeting:
            raise TpunbError("This steps() iterator belongs to the background run. Make another with tpunb.steps().")
        is_first_here, self._handover = state is not self._state, None
        is_last = self._stop is not None and self._next >= self._stop
        try:
            self._track(is_complete=True)
            if is_first_here:
                self._enter(state)
            if follower := self._recorder and self._runtime.follower:
                follower.reach_boundary(self._site, self._next + self._offset, is_last)
            must_end = self._meet(state, may_skip=not is_first_here and self._next != self._stop).end
            if must_end and len(state.loops) == 1:
                self._obey_stop(state, has_begun=not is_first_here)
        except BaseException:
            self.suspend()
            raise
        if follower:
            follower.leave_boundary(must_end or is_last)
        if must_end or is_last:
            self.close()
            raise StopIteration
        if self._recorder:
            self._recorder.begin_step(self._next + self._offset)
            self._rounds.next_step = self._next + self._offset + 1
        self._step_began = Clocks.read(self._runtime, is_recorded=self._recorder is not None)
        state.steps_begun += 1
        self._next += 1
        return self._next - 1

    def _enter(self, state: RequestState) -> None:
        self.suspend()
        is_outermost = not state.loops  # only that loop is a run's progress
        self._state, self._recorder = state, self._runtime.recorder if state.is_run and is_outermost else None
        state.loops.add(self)
        state.preemption_notice = preemption.notice
        self._stop_listening = preemption.listen()  # SIGTERM is a notice only while a next boundary can act on it
        if self._recorder and state.stepped_at:  # the script counts its steps itself after all
            self._recorder.begin_steps_anew()
            state.stepped_at = None
        if self._recorder and not state.stopped_loops:
            self._begin_round(self._recorder)

    def _begin_round(self, recorder: Recorder) -> None:
        if self._place is None:
            self._rounds = Rounds()
            self._rounds.begin(self._next, self._stop)
        else:
            self._rounds = recorder.numbering.begin(self._place, nesting.epoch(), self._next, self._stop)
        rounds = self._rounds
        start, self._offset = rounds.next_step, rounds.offset
        stop = None if self._stop is None else min(self._stop + self._offset, MAX_STEP)
        if recorder.last_of_stretch is None:
            recorder.write({"type": "loop", "start": start, "stop": stop, "round": rounds.count})

    def _obey_stop(self, state: RequestState, has_begun: bool) -> None:
        """Has the loops around this one end too. Where they can't, the run ends at its next `steps()` loop."""
        is_breaking = any(isinstance(one, breaking.Breaker) and one.is_waiting for one in state.observers)
        if has_begun or not state.stopped_loops:
            if not is_breaking:
                state.observers.append(breaking.Breaker())
        elif is_breaking and self._site not in state.stopped_loops:  # such as an evaluation at the end of the epoch
            self._warn(breaking.describe_skipped_loop())
        else:
            self._warn(breaking.describe_skipped_code())
            self._runtime.guard.interrupts.stop()  # or a loop over epochs would go round without steps
        state.stopped_loops.add(self._site)

    def _warn(self, text: str) -> None:
        if self._recorder and self._runtime.rank == 0:
            self._recorder.write({"type": "warning", "text": text})

    def _meet(self, state: RequestState, may_skip: bool) -> Boundary:
        """Meets the other ranks, and runs the requests that wait for this boundary.

        It needs no vote if one during the step has said that there is nothing to do here.
        """
        runtime = self._runtime
        skips = may_skip and state.may_skip_boundary and runtime.backend.lazy is None
        if self._step_began:
            state.step_seconds = time.perf_counter() - runtime.held_seconds - self._step_began.wall
        self._is_meeting = True
        state.boundary_wanted, state.pause_asked_at = False, None  # this is one
        try:
            while True:
                boundary = Boundary() if skips else self._vote(state)
                self._time_step()  # now, as what follows is no part of the step
                if boundary.preempted:
                    preemption.notice.clear()
                    runtime.note(f"A preemption notice came before step {self._next}.")
                for observer in state.observers:
                    observer.at_boundary(boundary.preempted)
                if boundary.serving is None:
                    if boundary.end or not (self._recorder and nan_pause.pause_if_due(runtime)):
                        return boundary
                    skips = False  # the user may have pressed Stop during the pause
                elif runtime.serve_next_request and (not boundary.serving or runtime.rank in boundary.serving):
                    runtime.serve_next_request()
        finally:
            self._is_meeting = state.may_skip_boundary = False

    def _vote(self, state: RequestState) -> Boundary:
        lazy = self._runtime.backend.lazy
        readings = lazy.take_readings() if lazy else 0
        what = "the end of steps()" if self._next == self._stop else f"step {self._next}"
        if readings:
            what += f", with {count_of(readings, 'device value')} reported"
        site = frames.call_site() if state.is_guarded else ()
        vote = Step(
            state.ranks, site, what, self._next, readings, steps_begun=state.steps_begun, preempted=state.is_preempted
        )
        boundary = self._runtime.guard.agree(state, vote).boundary
        assert boundary
        if lazy:
            lazy.flush()
        return boundary

    def _track(self, is_complete: bool) -> None:
        runtime = self._runtime
        if self._step_began and self._recorder and runtime.tracker and runtime.guard.state is self._state:
            runtime.tracker.end_step(self._next - 1 + self._offset, is_complete)

    def _time_step(self, is_held: bool = False) -> None:
        began, self._step_began, step = self._step_began, None, self._next - 1 + self._offset
        if began and self._recorder:
            self._recorder.time_step(step, Clocks.read(self._runtime).since(began), is_held)
            self._was_held = is_held
        elif self._was_held and self._recorder and not is_held:
            self._was_held = False
            self._recorder.after_step(step)

    def note_hold(self) -> None:
        if self._is_meeting:
            self._time_step(is_held=True)

    def suspend(self) -> None:
        self.take_back_if_unused()
        self._track(is_complete=False)
        self._time_step()
        if self._recorder and self._place is not None and self._rounds.is_open:
            self._recorder.numbering.end(self._place)
        if self._state:
            self._state.loops.discard(self)
        if self._stop_listening:
            self._stop_listening()
        self._state = self._recorder = self._stop_listening = None

    def close(self) -> None:
        """Ends the loop for good, as a generator's `close` does."""
        self._is_over = True
        self.suspend()

    def __del__(self) -> None:
        self.suspend()

    def next_for(self, caller: FrameType | None, is_first: bool) -> int:
        """As `next`, for an iterator such as `zip`, which may never pass the number on to the caller's loop."""
        step = next(self)
        self._handover = nesting.Handover.begin(caller, step, is_first)
        return step

    def take_back_if_unused(self) -> None:
        """Undoes the last step if it never reached the loop's body, as when `zip` has run out of batches."""
        handover, self._handover = self._handover, None
        has_reported = self._recorder is not None and self._recorder.has_reported_in_step
        if handover and self._step_began and not has_reported and handover.has_failed():
            self._next, self._step_began = self._next - 1, None
            if self._recorder:
                self._rounds.next_step = self._next + self._offset
                self._recorder.step = self._rounds.next_step - 1


class _Lent:
    """The steps as one `zip`, or the like, draws them. It is freed with that, even if the user keeps the steps."""

    def __init__(self, steps: _Steps) -> None:
        self._steps, self._is_first = steps, True

    def __iter__(self) -> _Lent:
        return self

    def __next__(self) -> int:
        is_first, self._is_first = self._is_first, False
        return self._steps.next_for(nesting.innermost_user_frame(), is_first)

    def close(self) -> None:
        self._steps.close()

    def __del__(self) -> None:
        self._steps.take_back_if_unused()
