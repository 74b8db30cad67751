"""The curves of a run, in arrays that grow as its log is read."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence

import numpy as np

# No two series share a revision, so one that replaces another is never taken for its continuation.
_revisions = itertools.count(1)


def as_floats(columns: Sequence[Sequence[float]]) -> np.ndarray:
    try:
        return np.array(columns, float)
    except OverflowError:  # an integer can be larger than any float
        return np.array([[_clamp(value) for value in column] for column in columns], float)


def _clamp(value: float) -> float:
    if abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return value


class Series:
    """Columns of numbers, of which the first is the step.

    With `keep`, only at least that many of the last rows stay. `revision` changes whenever rows are dropped.
    """

    def __init__(self, width: int, keep: int | None = None) -> None:
        self._data, self._count, self._keep = np.empty((width, 0)), 0, keep
        self._settled = 0  # how many rows are from earlier attempts
        self.revision = next(_revisions)

    def __len__(self) -> int:
        return self._count

    def columns(self) -> np.ndarray:
        """A view of the columns, which later changes leave as it is."""
        return self._data[:, : self._count]

    def extend(self, *columns: Sequence[float]) -> None:
        self.append(as_floats(columns))

    def append(self, new: np.ndarray) -> None:
        if self._count + new.shape[1] > self._data.shape[1]:
            self._make_room(new.shape[1])
        self._data[:, self._count : self._count + new.shape[1]] = new
        self._count += new.shape[1]

    def _make_room(self, rows: int) -> None:
        kept = self.columns()[:, -self._keep :] if self._keep else self.columns()
        if dropped := self._count - kept.shape[1]:
            self._settled, self.revision = max(0, self._settled - dropped), next(_revisions)
        self._count = kept.shape[1]
        self._data = np.empty((len(kept), (self._count + rows) * 3 // 2))
        self._data[:, : self._count] = kept

    def copy_of_first(self, rows: int) -> Series:
        copy = Series(len(self._data))
        copy.append(self._data[:, :rows])
        copy._settled = min(rows, self._settled)
        return copy

    def begin_attempt(self) -> None:
        self._settled = self._count

    def rewind(self, start: int, stop: float) -> int:
        """Drops the rows of earlier attempts for the steps that a retry runs again. Returns how many those were."""
        steps = self.columns()[0, : self._settled]
        repeated = np.flatnonzero((start <= steps) & (steps < stop))
        if len(repeated):
            self._data = np.delete(self.columns(), repeated, axis=1)
            self._count, self._settled = self._count - len(repeated), self._settled - len(repeated)
            self.revision = next(_revisions)
        return len(repeated)


class Metric:
    """The steps, values and times of one metric on all ranks.

    Ranks usually report the same values, and then share one series, with the times of whichever was first.
    """

    def __init__(self, is_printed: bool = False) -> None:
        self.is_printed = is_printed
        self._shared = Series(3)
        self._rows: dict[int, int] = {}  # for each rank that agrees with the shared series, how far it has got
        self._own: dict[int, Series] = {}  # the series of each rank that has differed
        self.revision = next(_revisions)

    @property
    def is_shared(self) -> bool:
        return not self._own

    def extend(self, rank: int, steps: Sequence[int], values: Sequence[float], times: Sequence[float]) -> None:
        new = as_floats([steps, values, times])
        if rank not in self._own:
            done = self._rows.get(rank, 0)
            known = self._shared.columns()[:2, done : done + len(steps)]
            again = new[:2, : known.shape[1]]
            if known.tobytes() == again.tobytes() or np.array_equal(known, again, equal_nan=True):  # the first is quick
                self._shared.append(new[:, known.shape[1] :])
                self._rows[rank] = done + len(steps)
                return
            if self.is_printed and self._join(rank, new):
                return
            self._own[rank] = self._shared.copy_of_first(self._rows.pop(rank, 0))
        self._own[rank].append(new)

    def _join(self, rank: int, new: np.ndarray) -> bool:
        """Shares the series with a rank that agrees on the common steps. Each host draws a bar at other steps."""
        done = self._rows.get(rank, 0)
        ahead = self._shared.columns()[:, done:]
        is_later = np.maximum.accumulate(new[0]) > ahead[0, -1]
        steps, values, _ = new[:, ~is_later]
        _, ours, theirs = np.intersect1d(steps, ahead[0], return_indices=True)
        if not np.array_equal(values[ours], ahead[1, theirs], equal_nan=True):
            return False
        if not np.isfinite(values).all() and np.isfinite(ahead[1]).all():  # which must not go unseen
            return False
        self._shared.append(new[:, is_later])
        self._rows[rank] = len(self._shared) if is_later.any() else done + int((ahead[0] <= steps[-1]).sum())
        return True

    def distinct(self) -> dict[int, np.ndarray]:
        """Each rank's three columns. If all ranks agree as far as each has got, only those of the furthest."""
        columns = {rank: self._shared.columns()[:, :rows] for rank, rows in sorted(self._rows.items()) if rows}
        if not self._own and columns:
            furthest = max(columns, key=self._rows.__getitem__)
            return {furthest: columns[furthest]}
        columns |= {rank: series.columns() for rank, series in self._own.items() if len(series)}
        return dict(sorted(columns.items()))

    def begin_attempt(self) -> None:
        # A rank that was lost has not sent its last reports. Without those, it could never share the series again.
        self._rows = dict.fromkeys(self._rows, len(self._shared))
        for series in (self._shared, *self._own.values()):
            series.begin_attempt()

    def rewind(self, start: int, stop: float) -> None:
        dropped = self._shared.rewind(start, stop)
        self._rows = {rank: rows - dropped for rank, rows in self._rows.items()}
        if dropped + sum(series.rewind(start, stop) for series in self._own.values()):
            self.revision = next(_revisions)
