"""Follows work on the cluster to its end, and passes Ctrl-C on to it."""

from __future__ import annotations

import contextlib
import getpass
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from tpunb.client.session.remote import Remote
from tpunb.model.errors import Interrupted
from tpunb.output.records import Paused, Question
from tpunb.protocol.notebook import Interrupt, Page, ReadJournal, SendToWorkers
from tpunb.protocol.outcomes import still_running
from tpunb.protocol.pausing import USER_ANSWERS, UserAnswer
from tpunb.protocol.requests import Outcome
from tpunb.protocol.topics import Publication
from tpunb.transport.messages import Call


class Sink(Protocol):
    """Takes the events of a journal, and shows them."""

    @property
    def wait(self) -> float:
        """The most seconds that the sink may go without a call to `draw`."""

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
    """Holds back Ctrl-C, so that a process can be started and noted for ending with nothing between the two."""
    with _counted_interrupts() as presses:
        yield
    if presses:
        raise KeyboardInterrupt


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    interrupted: bool  # whether the user pressed Ctrl-C meanwhile
    paused: str | None = None  # where the work is paused, if it has not really ended


def follow(remote: Remote, request_id: str, opening: Call[Page], sink: Sink) -> Ending:
    """Makes the `opening` call, and reads the journal of `request_id` into `sink` until the work ends or pauses."""
    interrupts, asked = 0, set()
    with _counted_interrupts() as presses:
        try:
            page = remote.call(opening)
            while True:
                for rank, record in page.events:
                    if isinstance(record, Paused) and not (interrupts or page.outcome):
                        return Ending(Outcome(), interrupted=False, paused=record.places)
                    if not isinstance(record, Question):
                        sink.add(rank, record)
                if page.outcome is not None:
                    return Ending(page.outcome, interrupted=bool(interrupts or presses))
                sink.draw()
                for _, record in page.events:
                    if isinstance(record, Question) and record not in asked and not (interrupts or presses):
                        asked.add(record)
                        _ask(remote, record, sink, presses)
                if presses:
                    interrupts += len(presses)
                    presses.clear()
                    if places := remote.call(Interrupt(request_id, force=interrupts > 1)):
                        raise Interrupted(still_running(places))
                page = remote.call(ReadJournal(request_id, page.cursor, sink.wait))
        finally:
            sink.draw(final=True)


def _ask(remote: Remote, question: Question, sink: Sink, presses: list[float]) -> None:
    """Asks the user, and gives the answer to every rank. A Ctrl-C is added to `presses`."""
    sink.draw(final=True)
    is_main = threading.current_thread() is threading.main_thread()
    counting = signal.signal(signal.SIGINT, signal.default_int_handler) if is_main else None
    try:
        text = (getpass.getpass if question.is_secret else input)(question.prompt)
    except (EOFError, NotImplementedError):  # the second is from a front end without input
        text = None
    except KeyboardInterrupt:
        return presses.append(time.monotonic())
    finally:
        if counting:
            signal.signal(signal.SIGINT, counting)
    remote.call(SendToWorkers(Publication(USER_ANSWERS.name, UserAnswer(question, text)), None))
