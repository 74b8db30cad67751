"""Copies of inspected values in the host's memory, from which a view answers when the user zooms.

So a zoom shows the values that the first picture showed, even if the array has been donated since. It needs no device,
and holds none of a device's memory.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

import numpy as np
import psutil

from tpunb.arrays.layout import Spans

Pieces = list[tuple[Spans, np.ndarray]]
_SHARE_OF_FREE_MEMORY = 1 / 4  # for the latest inspection
_EARLIER_BYTES = 256 * 2**20  # for all the others together


@dataclass
class Snapshot:
    """This rank's pieces of the arrays of one inspection, by their paths."""

    room: float
    nbytes: int = 0
    leaves: dict[str, Pieces] = field(default_factory=dict)

    def has_room(self, size: int) -> bool:
        return self.nbytes + size <= self.room

    def keep(self, path: str, pieces: Pieces) -> None:
        """Keeps all of an array's pieces if there is room, and otherwise none."""
        size = sum(values.nbytes for _, values in pieces)
        if self.has_room(size):
            # Copies, as a view may keep a whole shard alive, and on a CPU the device's own buffer.
            self.leaves[path] = [(spans, np.array(values)) for spans, values in pieces]
            self.nbytes += size


class Snapshots:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._by_key: dict[str, Snapshot] = {}  # the oldest first
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(snapshot.nbytes for snapshot in self._by_key.values())

    def begin(self, key: str, ranks_on_machine: int) -> Snapshot:
        with self._lock:
            kept, room = {}, _EARLIER_BYTES
            for earlier_key, earlier in reversed(self._by_key.items()):
                if 0 < earlier.nbytes <= room:
                    kept[earlier_key], room = earlier, room - earlier.nbytes
            self._by_key = dict(reversed(kept.items()))
            self._by_key[key] = Snapshot(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY / ranks_on_machine)
            return self._by_key[key]

    def find(self, key: str, path: str) -> Pieces | None:
        with self._lock:
            return self._by_key[key].leaves.get(path) if key in self._by_key else None

    def clear(self) -> None:
        with self._lock:
            self._by_key = {}
