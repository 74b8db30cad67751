"""Notices threads that end with an exception.

Python prints a traceback and goes on. That is easily lost among other output, and the cell or the run then looks
complete although a thread's work, such as loading data, was never done.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable

from tpunb.host.failures import headline
from tpunb.records.requests import DeadThread

MAX_REPORTED = 20  # distinct ones, for one cell or one run


class DeadThreads:
    def __init__(self) -> None:
        self._unreported: dict[DeadThread, None] = {}
        self._listener: Callable[[DeadThread], None] | None = None
        self._heard: set[DeadThread] = set()
        self._lock = threading.Lock()
        self._pid, self._print_traceback = os.getpid(), threading.excepthook
        threading.excepthook = self._on_death

    def _on_death(self, event: threading.ExceptHookArgs) -> None:
        self._print_traceback(event)
        if event.exc_value is None or isinstance(event.exc_value, SystemExit) or os.getpid() != self._pid:
            return
        # Python numbers unnamed threads, and hosts may have counted differently: "Thread-7 (load)" becomes "load".
        name = re.sub(r"^Thread-\d+(?: \((.*)\))?$", r"\1", event.thread.name if event.thread else "")
        death = DeadThread(name or "unnamed", headline(event.exc_value))
        with self._lock:
            if len(self._unreported) < MAX_REPORTED:
                self._unreported[death] = None
            self._tell_listener(death)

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
        with self._lock:
            deaths, self._unreported = tuple(self._unreported), {}
        return deaths
