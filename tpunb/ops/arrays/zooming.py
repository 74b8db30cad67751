"""Reading a part of an inspected array again, when the user zooms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tpunb.arrays import cells, windows
from tpunb.arrays.layout import Spans
from tpunb.arrays.reader import OnDevice
from tpunb.arrays.reducing.stacks import HostStack, Stack, is_worth_reading, side_by_side
from tpunb.arrays.statistics import Bins
from tpunb.arrays.summaries import Gone, Patch
from tpunb.arrays.windows import Window
from tpunb.model.errors import TpunbError
from tpunb.ops.base import SideOp
from tpunb.runtime.zooming.snapshots import Pieces

if TYPE_CHECKING:
    from tpunb.ops.context import WorkerParts

_IDLE_SECONDS = 1.0


@dataclass(frozen=True)
class ReadWindow(SideOp[Patch | Bins | Gone | None]):
    """Gives this rank's part of a window on an inspected array: a patch, or with `as_histogram` its bins."""

    snapshot: str
    path: str
    window: Window
    as_histogram: bool

    def run(self, host: WorkerParts) -> Patch | Bins | Gone | None:
        if (pieces := host.runtime.snapshots.find(self.snapshot, self.path)) is None:
            return Gone(
                "The hosts have no copy of these values: they were too large, or have been freed since. "
                "To zoom, run %tpu_inspect again, on one array or on a slice of it."
            )
        pieces = [(spans, part) for spans, part in pieces if windows.overlap(spans, self.window.spans) is not None]
        if all(isinstance(part, np.ndarray) for _, part in pieces):
            return self._answer(pieces)
        with host.runtime.idleness.borrowed(_IDLE_SECONDS) as is_idle:
            if not is_idle:
                raise TpunbError(
                    "These values are only on the devices, which are busy. Zoom again when they have finished the "
                    "cell's work, or pause the run."
                )
            return self._answer(pieces)

    def _answer(self, pieces: Pieces) -> Patch | Bins | Gone | None:
        boxes = [box for spans, part in pieces if (box := self._box(spans, part))]
        if len(boxes) < len(pieces):
            return Gone(
                "These values were only on the devices, and the array has been donated or dropped since, or is a "
                "jax.Ref. To zoom, run %tpu_inspect again on an array that a variable keeps, or on a small slice."
            )
        if self.as_histogram:
            return Bins.join(side_by_side(Bins.of, [stack for _, stack in boxes]))
        return cells.merge(side_by_side(lambda box: cells.patch(self.window, *box), boxes)) if boxes else None

    def _box(self, spans: Spans, part: np.ndarray | OnDevice) -> tuple[Spans, Stack] | None:
        """What the window has of a piece, or None if the piece has gone."""
        common = windows.overlap(spans, self.window.spans)
        assert common is not None
        if isinstance(part, np.ndarray):
            return common, HostStack(part[(None, *windows.within(common, spans))])
        if (stack := part.stack(windows.relative(common, spans))) is None:
            return None
        return common, stack.read() if is_worth_reading(stack.nbytes) else stack
