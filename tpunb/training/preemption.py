"""Preemption notices. A machine that is about to be taken away sends its processes SIGTERM."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable

notice = threading.Event()  # is set from a notice until the ranks have met and acted on it


def listen() -> Callable[[], None]:
    """Has SIGTERM set `notice`, and not end the process. Call the result to undo that.

    Only the main thread can handle signals, so on any other both calls do nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        return lambda: None

    def on_notice(*_: object) -> None:
        notice.set()

    previous = signal.signal(signal.SIGTERM, on_notice)

    def stop_listening() -> None:
        if threading.current_thread() is threading.main_thread():  # the garbage collector may end a loop elsewhere
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)

    return stop_listening
