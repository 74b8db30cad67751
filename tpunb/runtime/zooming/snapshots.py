"""What a view of inspected values answers from when the user zooms. It holds none of a device's memory.

Values that the inspection has read are kept as copies, so a zoom shows them even if the array has been donated since.
Those that stayed on their device are found there again for as long as the user keeps the array.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

import numpy as np

from tpunb.arrays.layout import Spans
from tpunb.arrays.reader import OnDevice
from tpunb.process.machine import memory

Pieces = list[tuple[Spans, np.ndarray | OnDevice]]
_SHARE_OF_FREE_MEMORY = 1 / 4  # for the latest inspection
_EARLIER_BYTES = 256 * 2**20  # for all the others together
_MOST_KEPT = 200  # as many as there are live views


@dataclass
class Snapshot:
    """This rank's pieces of the arrays of one inspection, by their paths."""

    room: float
    nbytes: int = 0
    leaves: dict[str, Pieces] = field(default_factory=dict)

    def keep(self, path: str, pieces: Pieces) -> None:
        # Copies, as a view may keep a whole shard alive, and on a CPU the device's own buffer.
        self.leaves[path] = [
            (spans, np.array(part) if isinstance(part, np.ndarray) else part) for spans, part in pieces
        ]
        self.nbytes += sum(part.nbytes for _, part in pieces if isinstance(part, np.ndarray))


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
            kept: dict[str, Snapshot] = {}
            room = _EARLIER_BYTES
            for earlier_key, earlier in reversed(self._by_key.items()):
                if any(earlier.leaves.values()) and earlier.nbytes <= room and len(kept) < _MOST_KEPT:
                    kept[earlier_key], room = earlier, room - earlier.nbytes
            self._by_key = dict(reversed(kept.items()))
            self._by_key[key] = Snapshot(memory.measure().available * _SHARE_OF_FREE_MEMORY / ranks_on_machine)
            return self._by_key[key]

    def find(self, key: str, path: str) -> Pieces | None:
        with self._lock:
            return self._by_key[key].leaves.get(path) if key in self._by_key else None

    def clear(self) -> None:
        with self._lock:
            self._by_key = {}
