"""The calls of a `Slice` that look at what is on it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from tpunb.arrays import trees
from tpunb.client.display import frontend
from tpunb.client.refs import Ref
from tpunb.client.session.session import Session, new_id
from tpunb.client.session.transfer import check_expression, check_name, receive_all
from tpunb.model.errors import TpunbError
from tpunb.views.arrays.inspection import InspectionView, TreeInspectionView, summarise
from tpunb.views.arrays.memory import MemoryView
from tpunb.views.arrays.mesh import MeshView
from tpunb.views.arrays.sharding import ShardingView, TreeShardingView


class Seeing:
    """An expression is evaluated once on every host, under the guard."""

    _session: Session

    def _ask(self, op: str, expr: str) -> dict[int, Any]:
        return receive_all(self._session, self._session.request(op, expr=check_expression(expr)))

    def mesh(self, expr: str | None = None) -> MeshView:
        """The chips, hosts and links; with a mesh, a sharding or an array, how its axes lie on them."""
        return MeshView(self._session.info, self._ask("mesh", expr)[0] if expr else None)

    def sharding(self, expr: str) -> ShardingView | TreeShardingView:
        """Which device holds which part of an array or of a pytree's arrays. It reads only metadata."""
        leaves = trees.combine(self._ask("layouts", expr), f"`{expr}`")
        if leaves[0][0] == "":
            return ShardingView(self._session.info, expr, leaves[0][1])
        return TreeShardingView(self._session.info, expr, leaves)

    def inspect(self, expr: str) -> InspectionView | TreeInspectionView:
        """Statistics, NaNs and replicas that disagree, computed on the hosts."""
        reports = self._ask("inspect", expr)
        leaves = trees.combine({rank: report[0] for rank, report in reports.items()}, f"`{expr}`")
        views = {
            path: InspectionView(
                self._session.info,
                trees.short_path(path) or expr,
                layout,
                [shard for _, shards, _ in reports.values() for shard in shards[position]],
                resolution=reports[0][2],
            )
            for position, (path, layout) in enumerate(leaves)
        }
        return views[""] if "" in views else TreeInspectionView(self._session.info, expr, views)

    def memory(self) -> MemoryView:
        """Each device's memory, and the variables that hold it."""
        return MemoryView(self._session.info, self._session.request("memory"))

    def ref(self, expr: str) -> Ref:
        """A handle to an array or a pytree, which stays on the hosts."""
        return Ref.request(self._session, new_id(), expr, "ref", None, expr=check_expression(expr))

    def per_shard(self, code: str, inputs: Iterable[str], outputs: Iterable[str] = ()) -> None:
        """Runs `code` once for each shard of `inputs`, as NumPy arrays. `outputs` become global arrays."""
        inputs, outputs = ([names] if isinstance(names, str) else list(names) for names in (inputs, outputs))
        if not inputs:
            raise TpunbError("No inputs were named. Name at least one array, whose shards the code runs on.")
        for name in (*inputs, *outputs):
            check_name(name)
        self._session.request("per_shard", code=code, inputs=inputs, outputs=outputs)

    def _show_arrays(self, replies: dict[int, Any]) -> None:
        """Shows the arrays that were a cell's last expression and span hosts."""
        parts = receive_all(self._session, {rank: reply for rank, reply in replies.items() if reply})
        for glimpses in itertools.zip_longest(*parts.values()):
            frontend.show({"text/plain": summarise(self._session.info, list(filter(None, glimpses)))})
