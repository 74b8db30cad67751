"""Turns what the hosts report about arrays into views."""

from __future__ import annotations

import itertools

from tpunb.arrays import trees
from tpunb.arrays.summaries import ArrayPreview
from tpunb.client.display import frontend
from tpunb.client.session.session import Session
from tpunb.client.values import check_expression
from tpunb.ops.arrays.inspection import DescribeLayouts, Inspect
from tpunb.views.arrays.inspection import InspectionView, TreeInspectionView, summarise
from tpunb.views.arrays.sharding import ShardingView, TreeShardingView


def sharding(session: Session, expr: str) -> ShardingView | TreeShardingView:
    leaves = trees.combine(session.run(DescribeLayouts(check_expression(expr))), f"`{expr}`")
    path, layout = leaves[0]
    return ShardingView(session.info, expr, layout) if path == "" else TreeShardingView(session.info, expr, leaves)


def inspect(session: Session, expr: str) -> InspectionView | TreeInspectionView:
    reports = session.run(Inspect(check_expression(expr)))
    leaves = trees.combine({rank: report.leaves for rank, report in reports.items()}, f"`{expr}`")
    views = {}
    for position, (path, layout) in enumerate(leaves):
        shards = [shard for report in reports.values() for shard in report.shards[position]]
        name = trees.short_path(path) or expr
        views[path] = InspectionView(session.info, name, layout, shards, resolution=reports[0].resolution)
    return views[""] if "" in views else TreeInspectionView(session.info, expr, views)


def show_previews(session: Session, by_rank: dict[int, list[ArrayPreview] | None]) -> None:
    """Shows the arrays that were a cell's last expression and span hosts."""
    for parts in itertools.zip_longest(*filter(None, by_rank.values())):
        frontend.show({"text/plain": summarise(session.info, [part for part in parts if part])})
