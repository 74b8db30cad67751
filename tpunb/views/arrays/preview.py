"""The text for an array that spans hosts and is a cell's last expression."""

from __future__ import annotations

import numpy as np

from tpunb.arrays.layout import Layout
from tpunb.arrays.partial import total
from tpunb.arrays.printing import GAP, Piece, format_selection, join
from tpunb.arrays.summaries import ArrayPreview, Stats
from tpunb.arrays.values import corner_positions
from tpunb.model.hosts import SliceInfo, name_ranks
from tpunb.model.units import count_of, format_bytes
from tpunb.views.arrays.wording import describe_stats, describe_terms


def _corners(layout: Layout, pieces: list[Piece]) -> np.ma.MaskedArray:
    dtype = pieces[0][1].dtype if pieces else np.dtype(np.float32)
    if dtype.kind not in "biufc":  # NumPy prints only its own types well
        dtype = np.dtype(np.int8 if "int" in dtype.name else np.complex64 if "complex" in dtype.name else np.float32)
    wanted = corner_positions(layout.shape)
    if not layout.unreduced:
        return join(pieces, wanted, dtype)
    terms = join(pieces, [range(layout.terms), *wanted], dtype)
    return np.ma.MaskedArray(total(terms.data, layout.reduction), terms.mask.any(0))


def summarise(info: SliceInfo, glimpses: dict[int, ArrayPreview]) -> str:
    """Formats an array that spans hosts as NumPy would print it, under a line about its sharding.

    `glimpses` has the part of the array that each rank sent.
    """
    layout = next(iter(glimpses.values())).layout
    heading = (
        f"Array {layout.type_name}, {layout.spec_name} on {count_of(layout.device_count, 'device')} of "
        f"{info.title}, {format_bytes(layout.shard_bytes)} each"
    )
    if layout.data_of:
        heading += f"\n(these are the bits of {layout.data_of})"
    if layout.unreduced:
        heading += f"\n{describe_terms(layout)} They are combined here."
    if not all(layout.shape):  # an empty array has no values to miss
        return heading
    if not all(glimpse.is_ready for glimpse in glimpses.values()):
        return heading + "\n(its values are not ready)"
    pieces = [piece for glimpse in glimpses.values() for piece in glimpse.corners]
    corners = _corners(layout, pieces)
    held = set(layout.device_ids)
    others = name_ranks({device.rank for device in info.devices if device.id in held} - glimpses.keys())
    if corners.mask.all():
        return heading + f"\n(its values are on {others})"
    lines = [heading, format_selection(corners, layout.shape, max_line_width=110, precision=4, separator=", ")]
    if corners.mask.any():
        return "\n".join([*lines, f"({GAP} is on {others})"])
    known = [glimpse.stats for glimpse in glimpses.values() if glimpse.stats]
    if len(known) == len(glimpses):
        lines.append(describe_stats(sum(known, Stats())))
    return "\n".join(lines)
