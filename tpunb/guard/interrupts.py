"""Finds a safe place to stop an interrupted request, or to hold one.

Nothing is watched until an interrupt is asked for. From then on a trace function follows the user's
frames, and a ticking signal looks in on blocked calls. The longer it takes, the less safe a place
will do. Each place is only proposed: the decider has the ranks stop together or go on together.
"""

from __future__ import annotations

import enum
import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn, Protocol

from tpunb.guard.request_state import LineFollower, RequestState
from tpunb.guard.votes import Safety
from tpunb.process import frame_locals, frames
from tpunb.process.background import start_thread

# Seconds after an interrupt from which a place will do. "Clean" is with no donated buffer in reach.
BLOCKED_OUTSIDE_LOOPS = 0.2
OUTERMOST_LOOP_OR_BLOCKED = 2.0
CLEAN_LOOP = 3.5
CLEAN_ANYWHERE = 5.0
ANYWHERE = 10.0
# How long a pause waits for a step, before the head of any loop will do.
PAUSE_WITHOUT_STEPS = 2.0

_TICK_SECONDS = 0.05
_TICK_SIGNAL = signal.SIGURG  # libraries and scripts replace the handlers of SIGINT and SIGUSR1
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

frames.never_interrupt(__file__)


class Urgency(enum.Enum):
    """How long an interrupt may wait for a safe place."""

    SAFE = enum.auto()  # the user's first Ctrl-C
    SOON = enum.auto()  # the ranks have diverged, so the request has failed anyway
    NOW = enum.auto()  # the user has pressed again, or a host is lost


class Framework(Protocol):
    """What must be known of a framework to judge a place."""

    def is_framework(self, frame: FrameType) -> bool: ...

    def is_launching(self, frame: FrameType) -> bool: ...

    def holds_donated(self, value: Any) -> bool: ...


class Interrupts:
    """Stops the running request when it is asked to. `may_stop` and `offer` each put a place to the vote."""

    def __init__(
        self,
        framework: Framework,
        may_stop: Callable[[RequestState, Safety], bool],
        offer: Callable[..., None],
    ) -> None:
        self.state: RequestState | None = None
        self.launched_at = 0.0
        self._framework, self._may_stop, self._offer = framework, may_stop, offer
        self._deciding = False
        self._seen: tuple[int, int] | None = None
        self._still_ticks = 0
        self._loop_seen_at = 0.0
        self._wake = threading.Event()

    def listen(self) -> None:
        """Starts to listen for interrupts. Only the main thread can."""
        signal.signal(_TICK_SIGNAL, self._on_tick)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block signals, and pass that on
        start_thread("ticker", self._tick)

    def ask(self, state: RequestState, urgency: Urgency = Urgency.SAFE) -> None:
        """Asks a request to stop. Any thread may call this."""
        if urgency is Urgency.SAFE and state.was_asked:
            return
        state.was_asked = True
        state.forced |= urgency is Urgency.NOW
        state.takes_sigint &= urgency is Urgency.SAFE
        state.asked_at = time.monotonic() - (0 if urgency is Urgency.SAFE else CLEAN_ANYWHERE)
        self._wake.set()

    def ask_for_boundary(self, state: RequestState, is_pause: bool) -> None:
        """Asks a request to offer a place where it can be held. Any thread may call this."""
        state.boundary_wanted, state.is_only_serving = True, not is_pause
        if is_pause:
            state.pause_asked_at = time.monotonic()
            self._wake.set()

    def after_step(self, state: RequestState) -> None:
        """A step has been launched. The best place to stop or to stay is now the head of the loop around it."""
        state.stepped_at, state.step_line = time.monotonic(), None
        if not (state.boundary_wanted or state.keeps_pace or state.asked_at is not None):
            state.step_callers = {}
            return
        callers = self.callers(sys._getframe())
        users = [frame for frame in callers if frames.is_user_file(frame.f_code.co_filename)]
        state.is_looping_in_library |= bool(state.step_callers)
        if any(map(frames.loop_depth, users)) and not state.is_looping_in_library:
            callers = users  # a library's loop may be only a part of the step
        state.step_callers = {frame: frame.f_lasti for frame in callers}
        self.watch_frames()
        for frame in callers:
            frame.f_trace = self._on_line

    def follow(self, state: RequestState, follower: LineFollower, among: Iterable[FrameType]) -> None:
        """Traces these frames, for as long as the follower is among the request's. There is only one trace function."""
        state.followers[follower] = None
        if sys.gettrace() != self._on_call:
            sys.settrace(self._on_call)
        for frame in among:
            frame.f_trace = self._on_line

    def callers(self, innermost: FrameType) -> list[FrameType]:
        """The frames that may have the loop around a launch."""
        others = (frame for frame in frames.walk(innermost) if not frames.is_plumbing(frame))
        return [
            frame for frame in others if not (self._framework.is_framework(frame) or frame.f_code.co_flags & _SUSPENDS)
        ]

    def raise_at_next_line(self, state: RequestState, error: BaseException) -> None:
        """Keeps `error` until the user's current line is done. The next vote, or the request's end, also raises it."""
        state.deferred_error = error
        self.watch_frames()

    def switch(self, state: RequestState | None) -> None:
        """Makes `state` the running request."""
        self.state = state
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        if state and (state.followers or state.keeps_pace):  # it was held in the middle of a step
            sys.settrace(self._on_call)
        if state and _needs_ticks(state):
            self._wake.set()

    def deliver(self) -> None:
        """All ranks have agreed to stop here. If a script has a handler of its own, that decides instead."""
        state, handler = self.state, signal.getsignal(signal.SIGINT)
        if not (state and state.takes_sigint) or handler in (signal.default_int_handler, signal.SIG_DFL, None):
            self.stop()
        state.takes_sigint, state.was_asked, state.asked_at = False, True, None
        self._deciding = False  # so that a second Ctrl-C can end the handler
        signal.raise_signal(signal.SIGINT)

    def stop(self) -> NoReturn:
        if state := self.state:
            state.was_asked = True
            # A forced interrupt comes again, in case the code swallows it.
            state.asked_at = time.monotonic() + 1 if state.forced else None
        raise KeyboardInterrupt

    def before_statement(self, names: tuple[str, ...]) -> None:
        """The shell calls this before each top-level statement, with the variables that the statement uses."""
        if state := self.state:
            state.statement += 1
            state.names, state.voted_at, state.steps_since_vote = names, (), 0
            state.keeps_pace, state.step_line = False, None
            if not state.is_run:
                state.stepped_at = None
            if state.asked_at is not None:
                if state.statement == 1 or not state.loops or self._waited(state) >= 0:
                    self.propose(Safety.TOP_LEVEL)
                self.watch_frames()

    def before_launch(self) -> None:
        assert self.state
        waited = self._waited(self.state)
        if waited >= ANYWHERE or (waited >= CLEAN_ANYWHERE and self._is_clean(sys._getframe())):
            self.propose(Safety.LAUNCH)

    def propose(self, safety: Safety) -> None:
        state = self.state
        if state and state.asked_at is not None and self._may_stop(state, safety):
            self.deliver()

    def watch_frames(self) -> None:
        if sys.gettrace() != self._on_call:
            sys.settrace(self._on_call)
        for frame in frames.user_frames(sys._getframe()):
            frame.f_trace = self._on_line

    def _waited(self, state: RequestState) -> float:
        """Seconds since the interrupt. It is negative while no place but a step's end will do."""
        if state.asked_at is None:
            return -1.0
        # A step's end is the best place, so it gets time to come.
        patience = 3 + 2 * state.step_seconds if state.loops or state.stepped_at else 0
        return time.monotonic() - state.asked_at - (0 if state.forced else patience)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        is_wanted = frames.is_user_file(frame.f_code.co_filename) and self.state and _needs_every_line(self.state)
        return self._on_line if is_wanted else None

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        state = self.state
        for follower in tuple(state.followers) if state else ():
            follower.on_event(frame, event)
        if state and state.deferred_error is not None:
            if event == "line":
                state.raise_deferred_error()
            return self._on_line
        if state and (action := state.at_next_line) and not self._is_in_framework(frame):
            state.at_next_line = None
            action()
        if state and frame in state.step_callers and self._has_come_round(state, frame, event):
            offset, state.step_callers = state.step_callers[frame], {}
            if state.asked_at is not None:
                self.propose(Safety.TOP_LEVEL)
            elif state.boundary_wanted or state.keeps_pace:
                self._offer_after_step(state, frame, offset)
        elif state and event == "line" and state.step_line == (frame, frame.f_lineno):
            state.step_line = None
            if state.asked_at is None and (state.boundary_wanted or state.keeps_pace):
                self._offer(state, is_before_step=True)
        # An exception would end a generator for good, and it may be the user's source of data.
        elif state and event == "line" and not frame.f_code.co_flags & _SUSPENDS and state.interruptible:
            if state.asked_at is not None and frames.is_user_file(frame.f_code.co_filename):
                self._decide(state, self._judge_line, frame)
            elif _is_pause_overdue(state) and self._can_stay_at(frame):
                self._offer(state)
        if state and event == "return" and state.step_line and state.step_line[0] is frame:
            state.step_line = None
        if state is None or not (state.step_callers or state.step_line or state.followers or _needs_every_line(state)):
            sys.settrace(None)
            return None
        return self._on_line

    def _offer_after_step(self, state: RequestState, frame: FrameType, offset: int) -> None:
        """Another rank may be at a breakpoint before the next step. So if this one goes on, it offers there too."""
        code = frame.f_code
        lines = {at: line or 0 for start, end, line in code.co_lines() for at in range(start, end, 2)}
        last = max(lines.get(at, 0) for at in frames.loop_around(code, offset) or [offset])
        self._offer(state, passed=range(lines[offset] + 1, last + 1))
        if state.boundary_wanted or state.keeps_pace:
            state.step_line = frame, lines[offset]
            if sys.gettrace() != self._on_call:
                sys.settrace(self._on_call)

    def _is_in_framework(self, frame: FrameType) -> bool:
        """Whether this code is being traced, or is a callback of a running program."""
        return any(map(self._framework.is_framework, frames.walk(frame)))

    def _has_come_round(self, state: RequestState, frame: FrameType, event: str) -> bool:
        """Whether a loop around the latest step begins its next round."""
        if event == "return":
            del state.step_callers[frame]
        start = frames.loop_start(frame) if event == "line" else None
        return start is not None and start <= state.step_callers[frame]

    def _can_stay_at(self, frame: FrameType) -> bool:
        if frames.loop_start(frame) is None:
            return False
        return not self._is_in_framework(frame) and not self._donated([frame])

    def _tick(self) -> None:
        main = threading.main_thread().ident or 0
        while self._wake.wait():
            self._wake.clear()
            while (state := self.state) and _needs_ticks(state):
                signal.pthread_kill(main, _TICK_SIGNAL)
                time.sleep(_TICK_SECONDS)

    def _on_tick(self, signum: int, frame: FrameType | None) -> None:
        state = self.state
        if state and state.asked_at is not None and state.interruptible and frame:
            self.watch_frames()
            self._decide(state, self._judge_moment, frame)
        elif state and state.interruptible and (state.at_next_line or _is_pause_overdue(state)):
            self.watch_frames()

    def _decide(self, state: RequestState, judge: Callable[..., Safety | None], frame: FrameType) -> None:
        if self._deciding or not state.interruptible:
            return
        self._deciding = True
        try:
            if (safety := judge(state, frame)) is not None:
                self.propose(safety)
        finally:
            self._deciding = False

    def _judge_line(self, state: RequestState, frame: FrameType) -> Safety | None:
        """How safe the start of this line is, if it will do as a place to stop. Only the head of a loop can."""
        # An exception in a callback would fail the running program, and with it the weights.
        if not frames.is_at_loop_head(frame) or any(map(self._framework.is_launching, frames.walk(frame))):
            return None
        self._still_ticks, self._loop_seen_at = 0, time.monotonic()
        waited = self._waited(state)
        if sum(map(frames.loop_depth, frames.user_frames(frame))) == 1:
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                return Safety.TOP_LEVEL if waited >= 0 else None
            if waited >= OUTERMOST_LOOP_OR_BLOCKED:
                return Safety.LOOP
        return Safety.LOOP if waited >= CLEAN_LOOP and not self._donated([frame]) else None

    def _judge_moment(self, state: RequestState, frame: FrameType) -> Safety | None:
        """Whether the place where a tick found the main thread will do, as it may once the thread is blocked."""
        stack = list(frames.walk(frame))
        if not frames.may_interrupt(frame) or any(map(self._framework.is_launching, stack)):
            return None
        seen = id(frame), frame.f_lasti
        self._still_ticks = self._still_ticks + 1 if seen == self._seen else 0
        self._seen = seen
        waited = self._waited(state)
        if waited >= ANYWHERE or (state.forced and waited >= 0):
            return Safety.ANYWHERE
        # Waiting for a device is part of a step, which will end at a better place.
        blocked = self._still_ticks >= 2 and not any(map(self._framework.is_framework, stack))
        if not blocked:
            needed = CLEAN_ANYWHERE if time.monotonic() - self.launched_at > 1 else ANYWHERE
        elif not any(map(frames.loop_depth, frames.user_frames(frame))):
            needed = BLOCKED_OUTSIDE_LOOPS
        else:
            needed = OUTERMOST_LOOP_OR_BLOCKED if time.monotonic() - self._loop_seen_at > 1 else CLEAN_ANYWHERE
        return Safety.ANYWHERE if waited >= needed and self._is_clean(frame) else None

    def _is_clean(self, frame: FrameType) -> bool:
        return not self._donated(frames.user_frames(frame))

    def _donated(self, among: Iterable[FrameType]) -> bool:
        return any(self._framework.holds_donated(value) for frame in among for value in _variables(frame))


def _needs_ticks(state: RequestState) -> bool:
    return state.asked_at is not None or state.pause_asked_at is not None


def _needs_every_line(state: RequestState) -> bool:
    is_waiting = state.deferred_error is not None or state.at_next_line is not None
    return is_waiting or state.asked_at is not None or _is_pause_overdue(state)


def _is_pause_overdue(state: RequestState) -> bool:
    if state.pause_asked_at is None or state.loops:
        return False
    waited = time.monotonic() - max(state.pause_asked_at, state.stepped_at or 0)
    return waited > PAUSE_WITHOUT_STEPS + 2 * state.step_seconds


def _variables(frame: FrameType) -> list[Any]:
    own = list(frame_locals.read(frame).values())
    return own + [frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals]
