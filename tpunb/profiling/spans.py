"""Stretches of time, held in arrays since a trace has millions of them. All times are in seconds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

_DEEPEST = 32  # levels of nesting that are told apart


@dataclass(frozen=True)
class Spans:
    """Stretches that may overlap. Each has a label, which is a position in some table."""

    starts: np.ndarray
    ends: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, rows: Iterable[tuple[float, float, int]] = ()) -> Spans:
        table = np.array(list(rows), np.float64).reshape(-1, 3)
        return cls(table[:, 0], table[:, 1], table[:, 2].astype(np.int32))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: np.ndarray | slice) -> Spans:
        return Spans(self.starts[chosen], self.ends[chosen], self.labels[chosen])

    def __add__(self, other: Spans) -> Spans:
        return Spans(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends], np.r_[self.labels, other.labels])

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    def order(self) -> np.ndarray:
        """The positions that sort the spans by their starts, with each one before those inside it."""
        return np.lexsort((-self.ends, self.starts))

    def in_order(self) -> Spans:
        return self[self.order()]

    def parents(self) -> np.ndarray:
        """For spans that are in order, the position of the smallest one around each, or -1."""
        parents = np.full(len(self), -1, np.int32)
        rest = np.flatnonzero(self.ends > self.starts)
        for _ in range(_DEEPEST):
            if not len(rest):
                break
            ends = self.ends[rest]
            is_outer = np.r_[True, ends[1:] > np.maximum.accumulate(ends)[:-1]]
            parents[rest[~is_outer]] = rest[is_outer][np.cumsum(is_outer)[~is_outer] - 1]
            rest = rest[~is_outer]
        return parents

    def index_at(self, times: np.ndarray) -> np.ndarray:
        """For spans that are in order and apart, the position of the one that holds each time, or -1."""
        found = np.searchsorted(self.starts, times, "right") - 1
        return np.where(times < np.r_[self.ends, -np.inf][found], found, -1)

    def shares_of(self, asked: Spans, left_out: Cover) -> np.ndarray:
        """The length of each of `asked`, where a moment that n of these spans hold counts for 1/n."""
        edges = np.unique(np.r_[self.starts, self.ends, asked.starts, asked.ends])
        pieces = Spans(edges[:-1], edges[1:], np.zeros(len(edges[1:]), np.int32))
        begun, ended = (np.searchsorted(np.sort(times), pieces.starts, "right") for times in (self.starts, self.ends))
        seconds = np.maximum(0, pieces.lengths - left_out.within(pieces)) / np.maximum(1, begun - ended)
        until = np.r_[0, np.cumsum(seconds)]
        return until[np.searchsorted(edges, asked.ends)] - until[np.searchsorted(edges, asked.starts)]

    def union(self) -> Cover:
        """The time that is inside any of the spans."""
        order = np.argsort(self.starts, kind="stable")
        starts, reach = self.starts[order], np.maximum.accumulate(self.ends[order])
        is_first = starts > np.r_[-np.inf, reach[:-1]]
        return Cover(starts[is_first], reach[np.roll(is_first, -1)], np.zeros(is_first.sum(), np.int32))


class Cover(Spans):
    """Spans that are in order and apart, and so stand for a set of times."""

    def __or__(self, other: Spans) -> Cover:
        return (self + other).union()

    def gaps(self) -> Spans:
        """The time between the spans."""
        return Spans(self.ends[:-1], self.starts[1:], self.labels[1:])

    def within(self, spans: Spans) -> np.ndarray:
        """How much of each of `spans` is covered."""
        if not len(self):
            return np.zeros(len(spans))
        before = np.r_[0, np.cumsum(self.lengths)]

        def covered_until(times: np.ndarray) -> np.ndarray:
            latest = np.maximum(np.searchsorted(self.starts, times, "right") - 1, 0)
            starts = self.starts[latest]
            return before[latest] + np.clip(times - starts, 0, self.ends[latest] - starts)

        return covered_until(spans.ends) - covered_until(spans.starts)
