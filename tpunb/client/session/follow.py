"""Follows work on the cluster to its end, and passes Ctrl-C on to it."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

from tpunb.client.session.remote import Remote
from tpunb.model.errors import Interrupted
from tpunb.protocol.outcomes import still_running
from tpunb.protocol.requests import Outcome


class Sink(Protocol):
    @property
    def wait(self) -> float:
        """The longest that it may go without a call to `draw`."""

    def add(self, rank: int | None, record: Any) -> None: ...

    def draw(self, final: bool = False) -> None: ...


@contextlib.contextmanager
def _counted_interrupts() -> Iterator[list[float]]:
    """Collects the time of each Ctrl-C, so that none lands in the middle of a message or a drawing."""
    presses: list[float] = []
    if threading.current_thread() is not threading.main_thread():
        yield presses
        return

    def on_interrupt(*_: Any) -> None:
        if presses and time.monotonic() - presses[0] > 1:  # nobody has taken it up: this process is stuck
            raise KeyboardInterrupt
        presses.append(time.monotonic())

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, previous or signal.default_int_handler)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """For starting a process and noting that it must be ended, with nothing between the two."""
    with _counted_interrupts() as presses:
        yield
    if presses:
        raise KeyboardInterrupt


def follow(remote: Remote, request_id: str, opening: tuple, sink: Sink) -> tuple[Outcome, bool]:
    """Makes the `opening` call, and returns the outcome and whether the user interrupted."""
    interrupts = 0
    with _counted_interrupts() as presses:
        try:
            cursor, events, outcome = remote.call(*opening, 0.03)
            while True:
                for event in events:
                    sink.add(*event)
                if outcome is not None:
                    return outcome, bool(interrupts or presses)
                sink.draw()
                if presses:
                    interrupts += len(presses)
                    presses.clear()
                    if places := remote.call("interrupt", request_id, interrupts > 1):
                        raise Interrupted(still_running(places))
                cursor, events, outcome = remote.call("read", request_id, cursor, sink.wait)
        finally:
            sink.draw(final=True)
