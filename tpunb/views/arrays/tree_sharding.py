"""The view of how every array in a pytree is sharded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from tpunb.arrays import trees
from tpunb.arrays.advice import Advice, advise, find_unlike
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of, format_bytes, list_some
from tpunb.views.arrays import leaf_rows
from tpunb.views.arrays.explorer import NOTHING
from tpunb.views.arrays.sharding import ShardingView, describe_advice
from tpunb.views.arrays.wording import first_few
from tpunb.views.live.tree import Tree
from tpunb.views.live.view import TreeView
from tpunb.views.view import Markup, callout, element, joined, line, markup

_ADVICE_SHOWN = 5


class TreeShardingView(TreeView):
    """How every array in a pytree is sharded, and how much memory the arrays take per device.

    Attributes:
        leaves: A dict from each array's path to its ShardingView.
        rows: The rows of the table, each with `.path`, `.layout` and `.count`. Repeated layers share one row.
        nbytes: The total size of the arrays, without their replicas.
        bytes_by_device: A dict from device id to the bytes that the pytree takes on that device.
        advice: A list of suggestions for sharding arrays, with the largest saving first.
        name: The expression that names the pytree.
        leaf: The path of the array that is drawn below the table, or "" for none. You can set it before you show the
            view.
        axis: The mesh axis whose groups are coloured in that picture, or "" for none.
        device: The id of the device that is outlined in it, or "" for none.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, name: str, leaves: trees.Leaves, without_devices: Sequence[str] = ()) -> None:
        self.info, self.name, self._layouts, self._without_devices = info, name, dict(leaves), without_devices
        self.rows = trees.fold(leaves)
        self.nbytes = sum(layout.nbytes for _, layout in leaves)
        self.bytes_by_device = trees.bytes_by_device(self.rows)
        self.advice = advise(self.rows, len(info.devices))
        self.leaf: str = NOTHING
        self.axis: str = NOTHING
        self.device: int | str = NOTHING
        self._unlike = find_unlike(self.rows)

    @cached_property
    def leaves(self) -> dict[str, ShardingView]:  # type: ignore[override]
        """The view of each array, by its path."""
        return {path: ShardingView(self.info, trees.short_path(path), a) for path, a in self._layouts.items()}

    def title(self) -> str:
        return f"{self.name}: {count_of(len(self._layouts), 'array')}"

    def _totals(self) -> str:
        elements = sum(math.prod(layout.shape) for layout in self._layouts.values() if layout.bits)
        text = f"{elements:,} elements, {format_bytes(self.nbytes)} in all"
        if sizes := set(self.bytes_by_device.values()):
            text += f"; {'up to ' * (len(sizes) > 1)}{format_bytes(max(sizes))} per device"
        if in_host_memory := sum(layout.nbytes for layout in self._layouts.values() if layout.in_host_memory):
            text += f"; {format_bytes(in_host_memory)} of it is in host memory"
        if others := [trees.short_path(path) for path in self._without_devices]:
            text += f". Not counted, as they are on no device: {list_some(others)}"
        return f"{text}."

    def _advice_lines(self) -> list[str]:
        """What is unlike its siblings comes first. Rows that have one problem in common share a line."""
        by_path = {advice.path: advice for advice in self.advice}
        lines = []
        for path in sorted(self._unlike, key=lambda path: -by_path[path].saved_bytes if path in by_path else 0):
            start = describe_advice(by_path[path], self.name) + " It" if path in by_path else path
            lines.append(f"{start} is {self._unlike[path].words}.")
        alike: dict[str, list[Advice]] = {}
        for advice in self.advice:
            if advice.path not in self._unlike:
                alike.setdefault(advice.problem, []).append(advice)
        lines += map(self._describe_alike, alike.values())
        more = len(lines) - _ADVICE_SHOWN
        return lines if more <= 0 else [*lines[:_ADVICE_SHOWN], f"… and {more:,} more."]

    def _describe_alike(self, alike: list[Advice]) -> str:
        if len(alike) == 1:
            return describe_advice(alike[0], self.name)
        paths, first = {advice.path for advice in alike}, alike[0]
        count = sum(row.count for row in self.rows if row.path in paths)
        return (
            f"Each of {count:,} arrays {first.problem}. Sharding them, such as {first.path} {first.suggestion}, "
            f"would save {format_bytes(sum(advice.saved_bytes for advice in alike))} per device."
        )

    def _opened(self) -> str | None:
        if self.leaf or not (self.axis or self.device != NOTHING):
            return self.leaf or None
        return max(self._layouts, key=lambda path: self._layouts[path].nbytes)

    def _opened_html(self) -> Markup:
        if (path := self._opened()) is None:
            return markup("")
        leaf = self.leaves[path]
        leaf.axis, leaf.device = self.axis, self.device
        return joined(element("div", "margin-top:10px;font-weight:bold", leaf.title()), *leaf.body_html())

    def _tree(self) -> Tree:
        rows = sorted(self.rows, key=lambda row: not (row.layout.problem or row.path in self._unlike))
        longest = max(row.count * row.layout.device_bytes for row in rows)
        type_width = leaf_rows.width_of_types(row.layout for row in rows)
        nodes = [leaf_rows.size_node(row, longest, type_width, self._note(row)) for row in rows]
        header = "Path", *leaf_rows.HEADER
        return Tree(header, nodes, leaf_rows.NUMERIC, leaf_rows.BAR_AFTER, self._opened(), self._opened_html)

    def _note(self, row: trees.Row) -> str:
        if (unlike := self._unlike.get(row.path)) is None:
            return ""
        return "split unlike the other layers" if unlike.is_among_layers else leaf_rows.describe_copies(row.layout)

    def body_text(self) -> str:
        problems = first_few([f"{row.path} is {row.layout.problem}." for row in self.rows if row.layout.problem])
        return "\n".join([self._totals(), *problems, *self._advice_lines(), self._tree().text()])

    def body_html(self) -> Sequence[object]:
        return [line(self._totals()), *map(callout, self._advice_lines()), self._tree()]
