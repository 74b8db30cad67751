"""The rows in which views list the arrays of a pytree, with their sizes."""

from __future__ import annotations

import re
from collections.abc import Callable

from tpunb.arrays import trees
from tpunb.arrays.layout import Layout, LayoutKind
from tpunb.model.units import format_bytes
from tpunb.views.live.tree import Node, Number
from tpunb.views.view import Markup, code, element, joined, markup, muted, unbroken

HEADER = ("Type", "Sharding", "Per device", "In all")
NUMERIC, BAR_AFTER = (3, 4), 2  # a bar between the two sizes could be read as either
_UNBROKEN_SHARDING = 24  # letters


def size_cell(count: int | None) -> Number:
    return Number(format_bytes(count), count)


def name_with_count(name: str, count: int) -> Markup:
    """A long name breaks between its parts, if it must."""
    parts = [piece for part in re.split(r"(?=\.)|(?<=\])(?=\[)", name) for piece in (part, markup("<wbr>"))]
    return element("span", "", code(joined(*parts[:-1])), unbroken(muted(f" ×{count:,}")) if count > 1 else "")


def type_cell(layout: Layout) -> Markup:
    return unbroken(code(layout.type_name))


def _sharding_cell(layout: Layout) -> Markup:
    """Only a sharding that is long may wrap."""
    text = "deleted" if layout.deleted else layout.spec_name + " in host memory" * layout.is_offloaded
    return code(text) if len(text) > _UNBROKEN_SHARDING else unbroken(code(text))


def describe_copies(layout: Layout) -> str:
    """A note for an array that takes more memory than it needs to."""
    if layout.replicas > 1:
        return f"replicated, {layout.replicas:,} copies"
    return "all on one device" if layout.device_count == 1 else "split fewer ways than the others"


def size_node(row: trees.Row, longest_bar: int, note: str = "", can_open: bool = True) -> Node:
    """A row with the cells of `HEADER` after its name. A row of several layers opens into one for each."""
    layout = row.layout
    is_known = layout.in_host_memory or bool(layout.device_count and not layout.problem)
    note = layout.problem or note or (layout.partial_name if layout.unreduced else "")

    def node(name: str, count: int, path: str | None, note: str, children: Callable[[], list[Node]] = list) -> Node:
        per_device = count * layout.device_bytes if is_known else None
        sizes = size_cell(per_device), size_cell(None if layout.kind == LayoutKind.UNKNOWN else count * layout.nbytes)
        cells = name_with_count(name, count), type_cell(layout), _sharding_cell(layout), *sizes
        return Node(cells, (per_device or 0) / max(1, longest_bar), note, path if can_open else None, children)

    if row.count == 1:
        return node(row.path, 1, row.members[0], note)
    return node(row.path, row.count, None, note, lambda: [node(trees.short_path(p), 1, p, "") for p in row.members])
