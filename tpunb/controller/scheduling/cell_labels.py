"""Gives each cell the name by which tracebacks and reports call it."""

from __future__ import annotations

from collections import Counter

from tpunb.protocol.requests import Request

_RECENT_CELLS = 200


class CellLabels:
    """A cell is called by its prompt's number. Hosts find source by that name, so other code under it gets "26.2"."""

    def __init__(self) -> None:
        self._labels: dict[tuple[int, int], str] = {}  # by the number and the hash of the source
        self._uses: Counter[int] = Counter()
        self._highest = 0
        self._recent: dict[str, None] = {}  # file names, the latest last

    def assign(self, request: Request) -> None:
        """Labels a request that has source. One that comes from no notebook's cell gets the next free number."""
        number = request.cell_number or self._highest + 1
        self._highest = max(self._highest, number)
        if (key := (number, hash(request.source))) not in self._labels:
            self._uses[number] += 1
            self._labels[key] = f"{number}.{self._uses[number]}" if self._uses[number] > 1 else str(number)
        request.label = self._labels[key]
        self._recent.pop(request.filename, None)
        self._recent[request.filename] = None
        if len(self._recent) > _RECENT_CELLS:
            del self._recent[next(iter(self._recent))]

    @property
    def recent_files(self) -> tuple[str, ...]:
        """The file names of the latest cells, the newest first."""
        return tuple(reversed(self._recent))
