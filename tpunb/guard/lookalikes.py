"""Notices when two threads launch the same program on different arrays that have the same provisional name.

The votes of those threads are equal, so the controller would pair them with other hosts' votes by chance.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Hashable, Sequence

from tpunb.guard.origins import Origin
from tpunb.guard.votes import Launch

_LAUNCHES_KEPT = 64  # for each thread

_Seen = tuple[Hashable, list[int]]  # what the controller compares, and which arrays were really behind that


class Lookalikes:
    def __init__(self) -> None:
        self._latest: weakref.WeakKeyDictionary[threading.Thread, deque[_Seen]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def has_twin(self, launch: Launch, arguments: Sequence[Origin]) -> bool:
        """Notes this thread's launch, and returns whether another living thread has made one that looks the same."""
        arrays = [maker.serial for maker, _ in arguments if maker.was_provisional]
        if not arrays:
            return False
        key, this = (launch.site, launch.program, launch.arguments), threading.current_thread()
        with self._lock:
            self._latest.setdefault(this, deque(maxlen=_LAUNCHES_KEPT)).append((key, arrays))
            others = [seen for thread, seen in self._latest.items() if thread is not this and thread.is_alive()]
            return any(theirs == key and their_arrays != arrays for seen in others for theirs, their_arrays in seen)
