"""The rows in which views list the arrays of a pytree, with their sizes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from tpunb.arrays import trees
from tpunb.arrays.layout import Layout, LayoutKind
from tpunb.model.units import format_bytes
from tpunb.views.live.tree import Node, Number
from tpunb.views.view import MONO, Markup, code, element, joined, markup, muted, unbroken

HEADER = ("Type and sharding", "Per device", "In all")
NUMERIC, BAR_AFTER = (2, 3), 1  # a bar between the two sizes could be read as either
_UNBROKEN = 30  # letters. Only a longer type, sharding or part of a name may wrap


def size_cell(count: int | None) -> Number:
    return Number(format_bytes(count), count)


def name_with_count(name: str, count: int) -> Markup:
    """A long name breaks between its parts, if it must."""
    parts: list[str] = []
    for part in re.split(r"(?=\.)|(?<=\])(?=\[)", name):
        is_range = "-" in part and len(part) <= _UNBROKEN  # a browser would break it at the hyphen
        parts += [unbroken(part) if is_range else part, markup("<wbr>")]
    return element("span", "", code(joined(*parts[:-1])), unbroken(muted(f" ×{count:,}")) if count > 1 else "")


def _in_one_piece(text: str) -> Markup:
    return code(text) if len(text) > _UNBROKEN else unbroken(code(text))


def type_cell(layout: Layout) -> Markup:
    return _in_one_piece(layout.type_name)


def width_of_types(layouts: Iterable[Layout]) -> int:
    return min(_UNBROKEN, max((len(layout.type_name) for layout in layouts), default=0))


def _type_and_sharding(layout: Layout, type_width: int) -> Markup:
    """They look like two columns where there is room, and one goes under the other where there isn't."""
    sharding = "deleted" if layout.deleted else layout.spec_name + " in host memory" * layout.is_offloaded
    first = element("span", f"display:inline-block;{MONO};min-width:{type_width + 1}ch", type_cell(layout))
    both = joined(first, " ", element("span", "display:inline-block", _in_one_piece(sharding)))
    return markup(both, f"{layout.type_name:{type_width}}  {sharding}")


def describe_copies(layout: Layout) -> str:
    """A note for an array that takes more memory than it needs to."""
    if layout.replicas > 1:
        return f"replicated, {layout.replicas:,} copies"
    return "all on one device" if layout.device_count == 1 else "split fewer ways than the others"


def size_node(row: trees.Row, longest_bar: int, type_width: int, note: str = "", can_open: bool = True) -> Node:
    """A row with the cells of `HEADER` after its name. A row of several layers opens into one for each."""
    layout = row.layout
    is_known = layout.in_host_memory or bool(layout.device_count and not layout.problem)
    note = layout.problem or note or (layout.partial_name if layout.unreduced else "")

    def node(name: str, count: int, path: str | None, note: str, children: Callable[[], list[Node]] = list) -> Node:
        per_device = count * layout.device_bytes if is_known else None
        sizes = size_cell(per_device), size_cell(None if layout.kind == LayoutKind.UNKNOWN else count * layout.nbytes)
        cells = name_with_count(name, count), _type_and_sharding(layout, type_width), *sizes
        return Node(cells, (per_device or 0) / max(1, longest_bar), note, path if can_open else None, children)

    if row.count == 1:
        return node(row.path, 1, row.members[0], note)
    return node(row.path, row.count, None, note, lambda: [node(trees.short_path(p), 1, p, "") for p in row.members])
