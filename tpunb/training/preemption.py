"""Preemption notices. A machine that is about to be taken away sends its processes SIGTERM."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any

notice = threading.Event()  # is set from a notice until the ranks have met and acted on it
_listeners = 0
_earlier_handler: Any = None


def _on_notice(*_: object) -> None:
    notice.set()


def listen() -> Callable[[], None]:
    """Has SIGTERM set `notice`, and not end the process. Call the result once to stop listening.

    Several loops may listen at once, and stop in any order. Only the main thread can handle signals, so on any other
    thread this does nothing.
    """
    global _listeners, _earlier_handler
    if threading.current_thread() is not threading.main_thread():
        return lambda: None
    _listeners += 1
    replaced = signal.signal(signal.SIGTERM, _on_notice)
    if replaced is not _on_notice:
        _earlier_handler = replaced
    return _stop_listening


def _stop_listening() -> None:
    global _listeners
    _listeners -= 1
    # The garbage collector may end a loop on another thread.
    if not _listeners and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _earlier_handler or signal.SIG_DFL)
