"""Reads a line's events into arrays, without a Python object for each field of each event.

To protobuf, messages that follow one another are one message, whose repeated fields collect all their values. So the
compiled parser turns many events into one list for each field. An event may leave a field out, and so a separator,
which has -1 in every field, goes between the events.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpunb.profiling.reading.schema import MESSAGES

_BATCH = 1 << 15
_SEPARATOR = MESSAGES["Events"](
    metadata_id=[-1], offset_ps=[-1], duration_ps=[-1], stats={"metadata_id": [-1]}
).SerializeToString()


def read_columns(events: Sequence[bytes], stat_id: int | None = None) -> list[np.ndarray]:
    """Returns four arrays: the events' metadata ids, offsets, durations, and integer stats of that id.

    A missing field is 0, and a missing stat is -1.
    """
    table = np.full((4, len(events)), -1, np.int64)
    for start in range(0, len(events), _BATCH):
        batch = events[start : start + _BATCH]
        merged = MESSAGES["Events"].FromString(_SEPARATOR.join(batch))
        rows = table[:, start : start + _BATCH]
        for row, field in zip(rows, (merged.metadata_id, merged.offset_ps, merged.duration_ps)):
            values = np.asarray(field, np.int64)
            is_real = values != -1
            row[:] = 0
            row[np.cumsum(~is_real)[is_real]] = values[is_real]
        if stat_id is not None:
            _read_stat(batch, merged.stats, stat_id, rows[3])
    return list(table)


def _read_stat(events: Sequence[bytes], stats: Any, stat_id: int, into: np.ndarray) -> None:
    """The values of each type are in a list of their own, so it takes the type of each stat to tell them apart."""
    ids = np.asarray(stats.metadata_id, np.int64)
    owners = np.cumsum(ids == -1)
    types = {}
    for first in np.unique(ids, return_index=True)[1]:
        for stat in MESSAGES["Event"].FromString(events[owners[first]]).stats:
            types[stat.metadata_id] = "uint" if stat.HasField("uint") else "int" if stat.HasField("int") else None
    if (wanted := types.get(stat_id)) is None:
        return
    is_of_type = np.isin(ids, [one for one, kind in types.items() if kind == wanted])
    values = np.asarray(getattr(stats, wanted), np.int64)
    if len(values) == is_of_type.sum():  # which fails only if a stat changes its type
        into[owners[ids == stat_id]] = values[ids[is_of_type] == stat_id]
