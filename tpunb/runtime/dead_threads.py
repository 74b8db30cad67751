"""Notices threads that end with an exception.

Python prints a traceback and goes on. That is easily lost among other output, and the cell or the run then looks
complete although a thread's work, such as loading data, was never done.
"""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from collections.abc import Callable

from tpunb.model.stacks import DeadThread
from tpunb.process.frames import of_all_threads
from tpunb.runtime.failures import headline

MAX_REPORTED = 20  # distinct ones, for one cell or one run
_DYING_SECONDS = 0.2


def _handling_exceptions() -> set[tuple[int, int]]:
    """The other threads that are in an `except` or `finally` block, each with the id of its exception."""
    found = set()
    for thread, error in of_all_threads(sys._current_exceptions).items():
        value = error[1] if isinstance(error, tuple) else error  # a tuple before Python 3.12
        if value is not None and thread != threading.get_ident():
            found.add((thread, id(value)))
    return found


class DeadThreads:
    def __init__(self) -> None:
        self._unreported: dict[DeadThread, None] = {}
        self._listener: Callable[[DeadThread], None] | None = None
        self._heard: set[DeadThread] = set()
        self._lock = threading.Lock()
        self._waited_for: set[tuple[int, int]] = set()
        self._pid = os.getpid()
        self._print_traceback, threading.excepthook = threading.excepthook, self._on_death
        self._print_unraisable, sys.unraisablehook = sys.unraisablehook, self._on_unraisable

    def _on_death(self, event: threading.ExceptHookArgs) -> None:
        # Python numbers unnamed threads, and hosts may have counted differently: "Thread-7 (load)" becomes "load".
        name = re.sub(r"^Thread-\d+(?: \((.*)\))?$", r"\1", event.thread.name if event.thread else "")
        self._record(name, event.exc_value)
        self._print_traceback(event)

    def _on_unraisable(self, event: sys.UnraisableHookArgs) -> None:
        if (event.err_msg or "").startswith("Exception ignored in thread"):  # one from the low-level `_thread`
            self._record("", event.exc_value)
        self._print_unraisable(event)

    def _record(self, name: str, error: BaseException | None) -> None:
        ended_well = isinstance(error, SystemExit) and not error.code
        if error is None or ended_well or os.getpid() != self._pid:
            return
        death = DeadThread(name or "unnamed", headline(error))
        with self._lock:
            if len(self._unreported) < MAX_REPORTED:
                self._unreported[death] = None
            self._tell_listener(death)

    def _wait_for_the_dying(self) -> None:
        """Gives threads a moment to die, as one often wakes the cell from a `finally` block just before it does.

        One that stays in an `except` block for other reasons is waited for only once.
        """
        deadline = time.monotonic() + _DYING_SECONDS
        handling = _handling_exceptions()
        while handling - self._waited_for and time.monotonic() < deadline:
            time.sleep(0.001)
            handling &= _handling_exceptions()
        self._waited_for = handling

    def _tell_listener(self, death: DeadThread) -> None:
        if self._listener and death not in self._heard and len(self._heard) < MAX_REPORTED:
            self._heard.add(death)
            self._listener(death)

    def listen(self, listener: Callable[[DeadThread], None] | None) -> None:
        """Has `listener` hear at once of the deaths that nobody has taken, and of each new one. None ends that."""
        with self._lock:
            self._listener, self._heard = listener, set()
            for death in self._unreported:
                self._tell_listener(death)

    def take(self) -> tuple[DeadThread, ...]:
        """The deaths since the last call."""
        self._wait_for_the_dying()
        with self._lock:
            deaths, self._unreported = tuple(self._unreported), {}
        return deaths
