"""Preemption notices. A machine that is about to be taken away sends its processes SIGTERM."""

from __future__ import annotations

import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tpunb.guard.request_state import RequestState
from tpunb.runtime.context import Runtime

notice = threading.Event()  # is set from a notice until the ranks have met and acted on it
_listeners = 0
_earlier_handler: Any = None
_keeps_handler = False


def _on_notice(*args: object) -> None:
    notice.set()
    if _keeps_handler and callable(_earlier_handler):
        _earlier_handler(*args)


def listen(keeps_handler: bool = False) -> Callable[[], None]:
    """Has SIGTERM set `notice`, and not end the process. Call the result once to stop listening.

    Several loops may listen at once, and stop in any order. Only the main thread can handle signals, so on any other
    thread this does nothing. With `keeps_handler`, a handler of the user's is still called.
    """
    global _listeners, _earlier_handler, _keeps_handler
    if threading.current_thread() is not threading.main_thread():
        return lambda: None
    _listeners += 1
    replaced = signal.signal(signal.SIGTERM, _on_notice)
    if replaced is not _on_notice:
        _earlier_handler, _keeps_handler = replaced, keeps_handler
    return _stop_listening


def _stop_listening() -> None:
    global _listeners
    _listeners -= 1
    # The garbage collector may end a loop on another thread.
    is_main = threading.current_thread() is threading.main_thread()
    if not _listeners and is_main and signal.getsignal(signal.SIGTERM) is _on_notice:
        signal.signal(signal.SIGTERM, _earlier_handler or signal.SIG_DFL)


class SyncPoints:
    """Answers libraries, such as Orbax, that ask at each step whether all hosts are to save for a preemption.

    Every vote of all ranks spreads a notice. So all learn of it at the same place in the program, and the next step
    that is asked about is the one.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def has_reached(self, step: int) -> bool:
        own, state = self._runtime.guard.state, self._runtime.guard.interrupts.state
        if state is None:
            return False
        asker = next((observer for observer in state.observers if isinstance(observer, _Asker)), None)
        if own and asker is None:
            state.observers.append(asker := _Asker(state))
        if own and asker and step != asker.step:
            self._look_for_notice(own, asker, step)
        return asker is not None and step == asker.step_to_save

    def _look_for_notice(self, state: RequestState, asker: _Asker, step: int) -> None:
        if state.common_votes == asker.votes and asker.step is not None:  # the step didn't span hosts
            self._runtime.guard.meet(state.ranks, f"asking about preemption at step {step}")
        if state.preemptions > asker.preemptions:
            asker.step_to_save = step
            if not state.loops:  # which clear it themselves, when they have acted on it
                notice.clear()
                self._runtime.note(f"A preemption notice came before step {step}.")
        asker.step, asker.votes, asker.preemptions = step, state.common_votes, state.preemptions


class _Asker:
    """What is known of a request that has asked. It listens for notices until the request ends."""

    def __init__(self, state: RequestState) -> None:
        self.step: int | None = None  # the latest that was asked about
        self.step_to_save: int | None = None
        self.votes, self.preemptions = state.common_votes, 0  # the request's counts at that time
        state.preemption_notice = notice
        self._stop_listening = weakref.finalize(self, listen(keeps_handler=True))  # a forced interrupt skips the end

    def at_boundary(self, preempted: bool) -> None:
        pass

    def at_request_end(self) -> None:
        self._stop_listening()
