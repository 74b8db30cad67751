"""The rows in which views list the arrays of a pytree, with their sizes."""

from __future__ import annotations

from collections.abc import Callable

from tpunb.arrays import trees
from tpunb.arrays.layout import Layout
from tpunb.model.units import format_bytes
from tpunb.views.live.tree import Node, Number
from tpunb.views.view import Markup, code, element, muted

HEADER = ("Type", "Sharding", "Per device", "In all")


def size_cell(count: int | None) -> Number:
    return Number(format_bytes(count), count)


def name_with_count(name: str, count: int) -> Markup:
    return element("span", "", code(name), muted(f" ×{count:,}") if count > 1 else "")


def _sharding(layout: Layout) -> str:
    return "deleted" if layout.deleted else layout.spec_name + " in host memory" * layout.is_offloaded


def size_node(row: trees.Row, longest_bar: int, note: str = "", can_open: bool = True) -> Node:
    """A row with the cells of `HEADER` after its name. A row of several layers opens into one for each."""
    layout = row.layout
    is_known = bool(layout.device_count) or layout.in_host_memory

    def node(name: str, count: int, path: str | None, note: str, children: Callable[[], list[Node]] = list) -> Node:
        per_device = count * layout.device_bytes if is_known else None
        sizes = size_cell(per_device), size_cell(count * layout.nbytes)
        cells = name_with_count(name, count), code(layout.type_name), code(_sharding(layout)), *sizes
        return Node(cells, (per_device or 0) / max(1, longest_bar), note, path if can_open else None, children)

    if row.count == 1:
        return node(row.path, 1, row.members[0], note)
    return node(row.path, row.count, None, note, lambda: [node(trees.short_path(p), 1, p, "") for p in row.members])
