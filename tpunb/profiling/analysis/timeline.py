"""Picks the blocks that show one step of one host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from tpunb.model.stacks import Place
from tpunb.profiling.analysis.device import Device
from tpunb.profiling.analysis.loop_thread import LoopThread
from tpunb.profiling.analysis.records import Block, StepTimeline, Tag
from tpunb.profiling.spans import Spans
from tpunb.profiling.trace import Doing, Trace, without_number

PYTHON_LANE = "Python"
_BARRIER = Tag("waiting for the other devices", "communication", "before the program begins")
_MOST_BLOCKS = 1000  # in a lane that are shown singly
_MOST_NAMES = 4000  # of which the longest block is shown singly too, so that a table's row can lead to it
_MOST_ENDS = 200


def operation_tag(trace: Trace, label: int) -> Tag:
    operation = trace.operations[label]
    place = trace.source_of(operation)
    detail = operation.category + (f", from {place.in_short}" if place else "")
    kind = "communication" if operation.exchange else "copies" if operation.waits_for_copy else "compute"
    return Tag(operation.name, kind, detail, f"{without_number(operation.program)}/{operation.name}")


def activity_tag(doing: Doing, place: Place | None) -> Tag:
    return Tag(doing.value, "input" if doing is Doing.INPUT else "host", str(place.in_short) if place else "")


def step_timeline(trace: Trace, device: Device, thread: LoopThread, start: float, end: float) -> StepTimeline:
    def inside(spans: Spans) -> Spans:
        chosen = spans[(spans.ends > start) & (spans.starts < end)].in_order()
        return Spans(np.maximum(chosen.starts, start), np.minimum(chosen.ends, end), chosen.labels)

    def tag_of(label: int) -> Tag:
        return _BARRIER if label < 0 else operation_tag(trace, label)

    ops = inside(device.ops[device.is_leaf])
    if device.has_threads:
        shown = _one_at_a_time(inside(device.ops[device.is_computation]), inside(device.exchanges))
    else:
        barriers = inside(device.barriers)
        shown = (ops + Spans(barriers.starts, barriers.ends, np.full(len(barriers), -1))).in_order()
    lanes = {
        PYTHON_LANE: _blocks(inside(thread.spans), lambda label: activity_tag(*thread.table[label]), "activities"),
        device.name: _blocks(shown, tag_of, "operations"),
        "Transfers": _blocks(inside(device.transfers), tag_of, "transfers"),
    }
    return StepTimeline(start, end, {name: lane for name, lane in lanes.items() if lane}, _collective_ends(trace, ops))


def _one_at_a_time(computations: Spans, exchanges: Spans) -> Spans:
    """Of operations that overlap, the one that began last shows. As in the figures, computing hides a collective."""
    every = exchanges + computations
    edges = np.unique(np.r_[every.starts, every.ends])
    owners = np.full(len(edges), -1)  # of the time from each edge to the next
    for position, (first, stop) in enumerate(zip(*np.searchsorted(edges, [every.starts, every.ends]).tolist())):
        owners[first:stop] = position
    changes = np.flatnonzero(np.diff(owners, prepend=-1))
    pieces = Spans(edges[changes[:-1]], edges[changes[1:]], owners[changes[:-1]])
    pieces = pieces[pieces.labels >= 0]
    return Spans(pieces.starts, pieces.ends, every.labels[pieces.labels])


def _blocks(spans: Spans, tag_of: Callable[[int], Tag], plural: str) -> list[Block]:
    """Keeps the longest spans, and joins each row of shorter ones. A long gap also ends such a row."""
    if not len(spans):
        return []
    gaps = spans.starts[1:] - spans.ends[:-1]
    is_single, longest_first = _longest(spans.lengths), np.argsort(-spans.lengths, kind="stable")
    is_single[longest_first[np.sort(np.unique(spans.labels[longest_first], return_index=True)[1])[:_MOST_NAMES]]] = True
    is_first = is_single | np.r_[True, is_single[:-1] | (_longest(gaps) & (gaps > spans.lengths.mean()))]
    firsts = np.flatnonzero(is_first)
    tags = {label: tag_of(label) for label in np.unique(spans.labels).tolist()}
    blocks = []
    for first, stop in zip(firsts.tolist(), [*firsts[1:].tolist(), len(spans)]):
        row = spans[first:stop]
        tag = tags[int(row.labels[row.lengths.argmax()])]
        if len(row) > 1:
            tag = Tag(f"{len(row):,} short {plural}", tag.kind, f"the longest is {tag.name}")
        blocks.append(Block(float(row.starts[0]), float(row.ends.max()), tag))
    return blocks


def _longest(lengths: np.ndarray) -> np.ndarray:
    chosen = np.zeros(len(lengths), bool)
    chosen[np.argsort(-lengths, kind="stable")[:_MOST_BLOCKS]] = True
    return chosen


def _collective_ends(trace: Trace, ops: Spans) -> dict[tuple[str, int], float]:
    labels = [n for n, one in enumerate(trace.operations) if one.exchange and one.exchange.phase != "start"]
    chosen, seen, ends = ops[np.isin(ops.labels, labels)][:_MOST_ENDS], Counter[str](), {}
    for label, end in zip(chosen.labels.tolist(), chosen.ends.tolist()):
        name = trace.operations[label].name
        ends[name, seen[name]] = end
        seen[name] += 1
    return ends
