"""The summary of an array that is a cell's last expression."""

from __future__ import annotations

from typing import Any

from tpunb.arrays.reader import ArrayReader
from tpunb.arrays.reducing.stacks import HostStack
from tpunb.arrays.shards import READY_SECONDS, data_layout, select, wait_until_ready
from tpunb.arrays.statistics import statistics
from tpunb.arrays.summaries import ArrayPreview, Stats
from tpunb.arrays.values import corner_positions
from tpunb.model.errors import TpunbError

_PREVIEW_BYTES = 32 * 2**20  # per shard. A preview must come at once, so it doesn't wait for the compiler.


def preview(reader: ArrayReader, value: Any) -> ArrayPreview | None:
    """This rank's part of a summary, if `value` is an array whose own repr can't show its values."""
    array = reader.as_array(value)
    if array is None or array.is_deleted or array.is_whole:
        return None
    layout = data_layout(reader, value)
    try:
        wait_until_ready([array], "", READY_SECONDS)
    except TpunbError:
        return ArrayPreview(layout, [], None, is_ready=False)
    corners = [(index, part.copy()) for index, part in select(array, corner_positions(layout.shape))]
    if array.is_unreduced or layout.shard_bytes > _PREVIEW_BYTES:
        return ArrayPreview(layout, corners, None)
    stats = (statistics(HostStack(shard.read()[None])) for shard in array.shards() if shard.is_first_replica)
    return ArrayPreview(layout, corners, Stats.total(stats))
