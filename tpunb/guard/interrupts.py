"""Finds a safe place to stop an interrupted request.

Nothing is watched until an interrupt is asked for. From then on a trace function follows the user's
frames, and a ticking signal looks in on blocked calls. The longer it takes, the less safe a place
will do. Each place is only proposed: the decider has the ranks stop together or go on together.
"""

from __future__ import annotations

import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn

from tpunb.backends.protocol import Backend
from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Safety
from tpunb.process import frames

# Seconds after an interrupt from which a place will do. "Clean" is with no donated buffer in reach.
BLOCKED_OUTSIDE_LOOPS = 0.2
OUTERMOST_LOOP_OR_BLOCKED = 2.0
CLEAN_LOOP = 3.5
CLEAN_ANYWHERE = 5.0
ANYWHERE = 10.0

_TICK_SECONDS = 0.05
_TICK_SIGNAL = signal.SIGUSR1  # libraries replace the handler of SIGINT
_NEVER_INTERRUPTED = tuple(
    f"{frames.PACKAGE}{name}.py"
    for name in ("guard/interrupts", "guard/guard", "process/frames", "worker/main", "runtime/shell")
)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Interrupts:
    def __init__(self, backend: Backend, may_stop: Callable[[RequestState, Safety], bool]) -> None:
        self.activation: RequestState | None = None
        self.launched_at = 0.0
        self._backend, self._may_stop = backend, may_stop
        self._deciding = False
        self._seen: tuple[int, int] | None = None
        self._still_ticks = 0
        self._loop_seen_at = 0.0
        self._wake = threading.Event()

    def listen(self) -> None:
        """Call it on the main thread."""
        signal.signal(_TICK_SIGNAL, self._on_tick)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block signals, and pass that on
        threading.Thread(target=self._tick, name="tpunb-ticker", daemon=True).start()

    def ask(self, activation: RequestState, mode: str = "safe") -> None:
        """Any thread may call this. `mode` is "safe", "soon" (the ranks have diverged) or "now"."""
        if mode == "safe" and activation.was_asked:
            return
        activation.was_asked = True
        activation.forced |= mode == "now"
        activation.asked_at = time.monotonic() - (0 if mode == "safe" else CLEAN_ANYWHERE)
        self._wake.set()

    def switch(self, activation: RequestState | None) -> None:
        self.activation = activation
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        if activation and activation.asked_at is not None:
            self._wake.set()

    def stop(self) -> NoReturn:
        if activation := self.activation:
            activation.was_asked = True
            # A forced interrupt comes again, in case the code swallows it.
            activation.asked_at = time.monotonic() + 1 if activation.forced else None
        raise KeyboardInterrupt

    def before_statement(self, names: tuple[str, ...]) -> None:
        if activation := self.activation:
            activation.statement += 1
            activation.names = names
            if activation.asked_at is not None:
                if activation.statement == 1 or not activation.step_loops or self._waited(activation) >= 0:
                    self.propose(Safety.TOP_LEVEL)
                self.watch_frames()

    def before_launch(self) -> None:
        assert self.activation
        waited = self._waited(self.activation)
        if waited >= ANYWHERE or (waited >= CLEAN_ANYWHERE and self._is_clean(sys._getframe())):
            self.propose(Safety.LAUNCH)

    def propose(self, safety: Safety) -> None:
        activation = self.activation
        if activation and activation.asked_at is not None and self._may_stop(activation, safety):
            self.stop()

    def watch_frames(self) -> None:
        if sys.gettrace() != self._on_call:
            sys.settrace(self._on_call)
            for frame in frames.user_frames(sys._getframe()):
                frame.f_trace = self._on_line

    def _waited(self, activation: RequestState) -> float:
        if activation.asked_at is None:
            return -1.0
        # A step's end is the best place, so it gets time to come.
        patience = 3 + 2 * activation.step_seconds if activation.step_loops else 0
        return time.monotonic() - activation.asked_at - (0 if activation.forced else patience)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        return self._on_line if frames.is_user_file(frame.f_code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        activation = self.activation
        if activation is None or activation.asked_at is None:
            sys.settrace(None)
            return None
        # An exception would end a generator for good, and it may be the user's source of data.
        if event == "line" and not frame.f_code.co_flags & _SUSPENDS:
            self._decide(activation, self._judge_line, frame)
        return self._on_line

    def _tick(self) -> None:
        main = threading.main_thread().ident or 0
        while self._wake.wait():
            self._wake.clear()
            while (activation := self.activation) and activation.asked_at is not None:
                signal.pthread_kill(main, _TICK_SIGNAL)
                time.sleep(_TICK_SECONDS)

    def _on_tick(self, signum: int, frame: FrameType | None) -> None:
        activation = self.activation
        if activation and activation.asked_at is not None and activation.interruptible and frame:
            self.watch_frames()
            self._decide(activation, self._judge_moment, frame)

    def _decide(self, activation: RequestState, judge: Callable[..., Safety | None], frame: FrameType) -> None:
        if self._deciding or not activation.interruptible:
            return
        self._deciding = True
        try:
            if (safety := judge(activation, frame)) is not None:
                self.propose(safety)
        finally:
            self._deciding = False

    def _judge_line(self, activation: RequestState, frame: FrameType) -> Safety | None:
        if all(first != frame.f_lineno for first, _ in frames.loops(frame.f_code)):
            return None
        self._still_ticks, self._loop_seen_at = 0, time.monotonic()
        waited = self._waited(activation)
        if sum(map(frames.loop_depth, frames.user_frames(frame))) == 1:
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                return Safety.TOP_LEVEL if waited >= 0 else None
            if waited >= OUTERMOST_LOOP_OR_BLOCKED:
                return Safety.LOOP
        return Safety.LOOP if waited >= CLEAN_LOOP and not self._donated([frame]) else None

    def _judge_moment(self, activation: RequestState, frame: FrameType) -> Safety | None:
        stack = list(frames.walk(frame))
        if frame.f_code.co_filename in _NEVER_INTERRUPTED or any(map(self._backend.is_launching, stack)):
            return None
        seen = id(frame), frame.f_lasti
        self._still_ticks = self._still_ticks + 1 if seen == self._seen else 0
        self._seen = seen
        waited = self._waited(activation)
        if waited >= ANYWHERE or (activation.forced and waited >= 0):
            return Safety.ANYWHERE
        # Waiting for a device is part of a step, which will end at a better place.
        blocked = self._still_ticks >= 2 and not any(map(self._backend.is_framework, stack))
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
        return any(self._backend.holds_donated(value) for frame in among for value in _variables(frame))


def _variables(frame: FrameType) -> list[Any]:
    own = [] if frame.f_locals is frame.f_globals else list(frame.f_locals.values())
    return own + [frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals]
