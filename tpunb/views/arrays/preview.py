"""The text for an array that spans hosts and is a cell's last expression."""

from __future__ import annotations

import math

import numpy as np

from tpunb.arrays import values
from tpunb.arrays.summaries import ArrayPreview, Stats
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of, format_bytes
from tpunb.views.arrays.wording import describe_stats


def summarise(info: SliceInfo, glimpses: list[ArrayPreview]) -> str:
    """Formats an array that spans hosts as NumPy would print it, under a line about its sharding.

    `glimpses` has the part of the array that each rank sent.
    """
    layout = glimpses[0].layout
    heading = (
        f"Array {layout.type_name}, {layout.spec_name} on {count_of(layout.device_count, 'device')} of "
        f"{info.title}, {format_bytes(layout.shard_bytes)} each"
    )
    wanted, edge = values.corner_positions(layout.shape)
    pieces = [piece for glimpse in glimpses for piece in glimpse.corners]
    if sum(piece.size for _, piece in pieces) != math.prod(map(len, wanted)) or not pieces:
        if not all(layout.shape):  # an empty array has no values to miss
            return heading
        return heading + "\n(its values are not ready, or are on hosts that didn't run this cell)"
    dtype = pieces[0][1].dtype
    corners = np.empty([len(positions) for positions in wanted], dtype if dtype.kind in "biufc" else np.float32)
    for index, piece in pieces:
        corners[index] = piece
    for dim, size in enumerate(layout.shape):
        if size > 2 * edge:  # NumPy prints "..." only if it leaves something out, so add a filler
            corners = np.insert(corners, edge, corners.take(0, dim), dim)
    lines = [heading, np.array2string(corners, 110, 4, separator=", ", threshold=0, edgeitems=edge)]
    known = [glimpse.stats for glimpse in glimpses if glimpse.stats]
    if len(known) == len(glimpses):
        lines.append(describe_stats(sum(known, Stats())))
    return "\n".join(lines)
