"""Holds a request in its place on one rank, and runs other requests among its variables meanwhile."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Exchange, ExchangeKind
from tpunb.output.records import Held
from tpunb.process import frames
from tpunb.process.background import log_errors
from tpunb.process.references.statements import Level, stack_at
from tpunb.runtime import frame_variables
from tpunb.runtime.assigning.assignments import Assignments
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import Weights, name_scopes, without_plumbing
from tpunb.runtime.weights import naming
from tpunb.runtime.weights.finding import find_weights
from tpunb.runtime.weights.keras import give_models_their_weights

frames.never_interrupt(__file__)
_FRAMES_SHOWN = 4


class Pausing:
    def __init__(self, runtime: Runtime, serve_next: Callable[..., None], send: Callable[[Held], None]) -> None:
        self._runtime, self._serve_next, self._send = runtime, serve_next, send

    def hold(self, state: RequestState, serial: int) -> None:
        """Returns once the controller lets the request go on."""
        runtime = self._runtime
        was_interruptible, state.interruptible = state.interruptible, False
        try:
            for loop in list(state.loops):
                loop.note_hold()
            with runtime.holding():
                stack = without_plumbing(stack_at(sys._getframe()), runtime.backend)
                users = frames.user_frames(sys._getframe())
                weights, note = self._find_weights(stack, users, is_for_user=not state.is_only_serving)
                self._send(Held(serial, _describe(users), note))
                while (boundary := runtime.guard.next_to_serve(state)).serving is not None:
                    if not boundary.serving or runtime.rank in boundary.serving:
                        self._serve_among(stack, users, weights, boundary.is_paused)
        finally:
            state.interruptible, state.is_only_serving = was_interruptible, False

    def _find_weights(self, stack: list[Level], users: list[FrameType], is_for_user: bool) -> tuple[list[Weights], str]:
        """Cells see all of the user's variables anyway, so there the weights are looked for only to name them."""
        runtime, holders = self._runtime, []
        with log_errors("looking for the newest weights"):
            give_models_their_weights(stack)
            if is_for_user or len(stack) > len(users):
                holders = find_weights(runtime.backend, runtime.latest_step, stack)
        if not holders:
            return [], ""
        scopes = name_scopes([level.frame for level in stack])
        weights = [Weights(one.frame, scopes[one.frame], one.name) for one in holders if not one.is_global]
        seen = runtime.namespace | frame_variables.look_at(runtime.namespace, users, weights, is_paused=True).values
        return weights, naming.describe(holders, seen, scopes)

    def _serve_among(self, stack: list[Level], users: list[FrameType], weights: list[Weights], is_paused: bool) -> None:
        runtime, show = self._runtime, frame_variables.shown_in if is_paused else frame_variables.shown_behind

        @contextlib.contextmanager
        def around() -> Iterator[None]:
            with show(runtime.namespace, users, weights) as runtime.shown:
                try:
                    with self._assigning(stack):
                        yield
                finally:
                    runtime.shown = None

        # This may be inside a trace function, where Python would trace nothing, and so an interrupt find no place.
        sys.call_tracing(self._serve_next, (around,))

    def serve_between_steps(self) -> None:
        """Runs a request beside a `tpunb.steps` loop, which shares the cells' variables with it."""
        stack = without_plumbing(stack_at(sys._getframe()), self._runtime.backend)
        self._serve_next(lambda: self._assigning(stack))

    @contextlib.contextmanager
    def _assigning(self, stack: list[Level]) -> Iterator[None]:
        runtime, state = self._runtime, self._runtime.own_thread("assign")
        tally = functools.partial(self._tally, state) if state.ranks is None else None
        runtime.assignments = Assignments(
            runtime.backend, runtime.namespace, stack, runtime.shown, runtime.latest_step, tally
        )
        state.observers.append(runtime.assignments)
        try:
            yield
        finally:
            runtime.assignments = None

    def _tally(self, state: RequestState, text: str) -> Iterable[str]:
        vote = Exchange(None, (), "the end of the cell", ExchangeKind.TALLY, text, steps_begun=state.steps_begun)
        return self._runtime.guard.agree(state, vote).values

    def on_breakpoint(self, *args: Any, **kwargs: Any) -> None:
        """Takes the place of `sys.breakpointhook`."""
        state = self._runtime.guard.state
        if os.environ.get("PYTHONBREAKPOINT") == "0":
            return
        if state and state.is_attended and not state.is_nested:
            self._runtime.guard.offer(state, is_breakpoint=True)
        elif state and state.is_attended:
            print("breakpoint() is skipped, as other code is waiting for this cell.", file=sys.stderr)
        else:
            print("breakpoint() is skipped, as nobody is at a notebook or a prompt to answer it.", file=sys.stderr)


def _describe(stack: list[FrameType]) -> str:
    places = [frames.place(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in stack[:_FRAMES_SHOWN]]
    return "\n    called from ".join(str(place.in_short) for place in places) or "library code"
