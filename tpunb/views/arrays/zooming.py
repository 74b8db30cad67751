"""Gets the part of an inspected array that is on screen."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tpunb.arrays import cells, windows
from tpunb.arrays.cells import Cells
from tpunb.arrays.layout import Spans
from tpunb.arrays.statistics import Bins
from tpunb.arrays.summaries import Gone, Patch
from tpunb.arrays.windows import Plane, Window
from tpunb.model.errors import TpunbError

# Asks these ranks for their parts of a window: patches, or if the flag is set, bins. A part may be `Gone`.
ReadWindow = Callable[[Window, bool, list[int]], list[Any]]
_AROUND_ONE = 11, 7  # the rows and the columns that are shown around one element, few enough for their numbers


class Zoom:
    """`first` is the window that was inspected, and `patches` make it up. `pieces` has each piece's rank and box."""

    def __init__(
        self, first: Window, patches: Sequence[Patch], pieces: Sequence[tuple[int, Spans]], read: ReadWindow | None
    ) -> None:
        self.first, self._patches, self._pieces, self._read = first, patches, pieces, read
        self._latest: tuple[Window, Cells] | None = None
        # Why the hosts will never answer again, once that is known. Only the first window can be shown then.
        self.refusal = "" if read else "The hosts have kept no copy of these values. Run %tpu_inspect again to zoom."

    def window(self, spans: Spans | None, plane: Plane) -> tuple[Window, Spans | None]:
        """The window for the box that a user has asked for. One element is shown among its neighbours, and marked."""
        if spans is None:
            return Window(self.first.spans, plane), None
        if (inside := windows.overlap(spans, self.first.spans)) is None:
            raise TpunbError("That is outside the slice that was inspected. Run %tpu_inspect on more of the array.")
        if windows.size_of(inside) > 1:
            return Window(inside, plane), None
        around = list(inside)
        for dim, length in zip(plane, _AROUND_ONE):
            if dim is not None:
                low, high = self.first.spans[dim]
                start = max(low, min(inside[dim][0] - length // 2, high - length))
                around[dim] = start, min(start + length, high)
        return Window(tuple(around), plane), inside

    def cells(self, window: Window) -> Cells:
        if window.grid_shape == self.first.grid_shape and self._is_first(window):
            return cells.join(window, self._patches)
        latest = self._latest
        if latest is None or latest[0] != window:
            latest = self._latest = window, cells.join(window, self._ask(window, as_histogram=False))
        return latest[1]

    def sharpest(self, window: Window) -> Window:
        """`window`; or, if that is all of the array and the hosts no longer have it, the coarser one that is here."""
        try:
            self.cells(window)
        except TpunbError:
            if not self._is_first(window):
                raise
            return self.first
        return window

    def bins(self, window: Window) -> Bins:
        return Bins.join(self._ask(window, as_histogram=True))

    def _is_first(self, window: Window) -> bool:
        return dataclasses.replace(window, most_cells=self.first.most_cells) == self.first

    def _ask(self, window: Window, as_histogram: bool) -> list[Any]:
        if self._read and not self.refusal:
            ranks = {rank for rank, spans in self._pieces if windows.overlap(spans, window.spans) is not None}
            parts = self._read(window, as_histogram, sorted(ranks))
            if (gone := next((part for part in parts if isinstance(part, Gone)), None)) is None:
                return parts
            self.refusal = gone.why
        raise TpunbError(self.refusal)
