"""Turns what the hosts report about arrays into views."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tpunb.arrays import trees, windows
from tpunb.arrays.layout import Layout
from tpunb.arrays.summaries import ArrayPreview, Gone
from tpunb.arrays.windows import Window
from tpunb.client.display import frontend
from tpunb.client.session.session import Session
from tpunb.client.values import check_expression
from tpunb.ops.arrays.inspection import Inspect
from tpunb.ops.arrays.layouts import DescribeLayouts
from tpunb.ops.arrays.memory import MeasureMemory, MeasureValue
from tpunb.ops.arrays.zooming import ReadWindow
from tpunb.process.garbage import collector_paused
from tpunb.protocol.notebook import ReadCopies
from tpunb.protocol.requests import new_id
from tpunb.views.arrays.inspection import InspectionView
from tpunb.views.arrays.memory import MemoryView
from tpunb.views.arrays.preview import summarise
from tpunb.views.arrays.sharding import ShardingView
from tpunb.views.arrays.tree_inspection import TreeInspectionView
from tpunb.views.arrays.tree_sharding import TreeShardingView
from tpunb.views.live import page

_RANKS_AT_ONCE = 16
_WINDOW_SECONDS = 120.0


def sharding(session: Session, expr: str) -> ShardingView | TreeShardingView:
    expr = check_expression(expr)
    reports = session.run(DescribeLayouts(expr))
    leaves = trees.combine({rank: report.leaves for rank, report in reports.items()}, f"`{expr}`")
    (path, layout), subject = leaves[0], reports[0].subject
    if path == "":
        return ShardingView(session.info, subject.name, layout, subject.spans, subject.is_new_array)
    return TreeShardingView(session.info, expr, leaves, reports[0].without_devices)


@collector_paused()
def inspect(session: Session, expr: str) -> InspectionView | TreeInspectionView:
    expr = check_expression(expr)
    snapshot = new_id() if page.is_watching() else None
    reports = session.run(Inspect(expr, snapshot))
    first = reports[0]

    def view_of(path: str, layout: Layout, ranks: list[int]) -> InspectionView:
        shards = [shard for rank in ranks for shard in reports[rank].shards.get(path, ())]
        if problems := [reports[rank].problems[path] for rank in ranks if path in reports[rank].problems]:
            layout, shards = dataclasses.replace(layout, problem=problems[0]), []
        window = Window(
            first.spans or windows.whole(layout.shape), windows.default_plane(layout, first.spans), first.most_cells
        )
        read = functools.partial(_read_window, session, snapshot, path) if snapshot else None
        return InspectionView(session.info, expr, path, layout, shards, window, read, first.is_new_array)

    on_devices = trees.combine({rank: report.leaves for rank, report in reports.items()}, f"`{expr}`")
    views = {path: view_of(path, layout, list(reports)) for path, layout in on_devices}
    # Arrays in host memory may differ in shape between hosts, as batches do. Each shape is then a leaf of its own.
    holders: dict[tuple[str, Layout], list[int]] = {}
    for rank, report in reports.items():
        for leaf in report.host_leaves:
            holders.setdefault(leaf, []).append(rank)
    for (path, layout), ranks in holders.items():
        key = f"{path} on {session.info.rank_noun} {ranks[0]}" if path in views else path
        views[key] = view_of(path, layout, ranks)
    return views[""] if list(views) == [""] else TreeInspectionView(session.info, expr, views)


def _read_window(
    session: Session, snapshot: str, path: str, window: Window, as_histogram: bool, ranks: list[int]
) -> list[Any]:
    if session.closed:
        why = "The slice is disconnected. To zoom, run %tpu_connect, make the array, and run %tpu_inspect again."
        return [Gone(why)]
    op = ReadWindow(snapshot, path, window, as_histogram)
    with ThreadPoolExecutor(_RANKS_AT_ONCE, "tpunb-zoom") as pool:
        return [part for part in pool.map(lambda rank: session.run_aside(op, rank, _WINDOW_SECONDS), ranks) if part]


def memory(session: Session, expr: str | None) -> MemoryView:
    if expr is None:
        return MemoryView(session.info, session.run(MeasureMemory()), copies=session.remote.call(ReadCopies()))
    replies = session.run(MeasureValue(check_expression(expr)))
    subject, reports = replies[0][0], {rank: report for rank, (_, report) in replies.items()}
    return MemoryView(session.info, reports, subject.name, is_sliced=subject.spans is not None)


def show_previews(session: Session, by_rank: dict[int, list[ArrayPreview] | None]) -> None:
    """Shows the arrays that were a cell's last expression and span hosts."""
    for parts in itertools.zip_longest(*(previews or () for previews in by_rank.values())):
        glimpses = {rank: part for rank, part in zip(by_rank, parts) if part}
        frontend.show({"text/plain": summarise(session.info, glimpses)})
