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
from tpunb.profiling.trace import Doing, Trace

PYTHON_LANE = "Python"
_MOST_BLOCKS = 1000  # in a lane that are shown singly
_MOST_ENDS = 200


def operation_tag(trace: Trace, label: int) -> Tag:
    operation = trace.operations[label]
    place = trace.source_of(operation)
    detail = operation.category + (f", from {place.in_short}" if place else "")
    return Tag(operation.name, "communication" if operation.exchange else "compute", detail)


def activity_tag(doing: Doing, place: Place | None) -> Tag:
    kind = {Doing.INPUT: "input", Doing.HOSTS: "communication"}.get(doing, "host")
    return Tag(doing.value, kind, str(place.in_short) if place else "")


def step_timeline(trace: Trace, device: Device, thread: LoopThread, start: float, end: float) -> StepTimeline:
    def inside(spans: Spans) -> Spans:
        chosen = spans[(spans.ends > start) & (spans.starts < end)].in_order()
        return Spans(np.maximum(chosen.starts, start), np.minimum(chosen.ends, end), chosen.labels)

    ops = inside(device.ops[device.is_leaf])
    lanes = {
        PYTHON_LANE: _blocks(inside(thread.spans), lambda label: activity_tag(*thread.table[label]), "activities"),
        device.name: _blocks(ops, lambda label: operation_tag(trace, label), "operations"),
        "in flight": _blocks(inside(device.transfers), lambda label: operation_tag(trace, label), "transfers"),
    }
    return StepTimeline(start, end, {name: lane for name, lane in lanes.items() if lane}, _collective_ends(trace, ops))


def _blocks(spans: Spans, tag_of: Callable[[int], Tag], plural: str) -> list[Block]:
    """Keeps the longest spans, and joins each row of shorter ones. A long gap also ends such a row."""
    if not len(spans):
        return []
    gaps = spans.starts[1:] - spans.ends[:-1]
    is_single = _longest(spans.lengths)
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
