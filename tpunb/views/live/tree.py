"""A table whose rows open into further rows. On a page it also sorts and filters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tpunb.views.live.page import Record
from tpunb.views.view import ALARM, LINE_COLOURS, Markup, Part, Table, element, escape, markup, meter, plain

_CHILDREN_SHOWN = 4  # under an open row of the static table
_BAR_WIDTH = 64
_UNBROKEN_NAME = 14  # letters. A longer name breaks if its table would be too wide


class Number(NamedTuple):
    """A cell that shows `shown`, and is sorted by `value`."""

    shown: object
    value: float | None


@dataclass(frozen=True)
class Node:
    """A row. Its first cell is its name."""

    cells: Sequence[object]
    share: float | None = None  # the length of its bar, from 0 to 1
    note: str = ""  # what is wrong with it
    leaf: str | None = None  # the path of the array whose view a click opens
    children: Callable[[], Iterable[Node]] = tuple  # made only when they are needed, as they may be many
    is_open: bool = False
    mark: str | None = None  # what a click marks on the view's timeline


@dataclass(frozen=True)
class Tree(Part):
    """`numeric` lists the columns to align right, and the bars follow the column `bar_after`."""

    header: Sequence[str]
    nodes: Sequence[Node]
    numeric: Sequence[int]
    bar_after: int | None = None
    opened: str | None = None  # the leaf whose view is shown below at first
    opened_html: Callable[[], Markup] = lambda: markup("")
    search: str = ""  # what its view finds when the page asks "search", if the nodes leave something out

    def _rows(self, nodes: Iterable[Node], depth: int = 0) -> Iterator[list[object]]:
        for node in nodes:
            name, *rest = (cell.shown if isinstance(cell, Number) else cell for cell in node.cells)
            note = element("div", f"color:{ALARM};font-size:12px", node.note) if node.note else ""
            room = f"min-width:{min(len(plain(name)), _UNBROKEN_NAME)}ch;overflow-wrap:anywhere"
            first = element("div", f"padding-left:{16 * depth}px;{room}", name, note)
            row = [markup(first, "  " * depth + plain(name)), *rest]
            if self.bar_after is not None:
                row.insert(
                    self.bar_after + 1, "" if node.share is None else meter(node.share, LINE_COLOURS[0], _BAR_WIDTH)
                )
            yield row
            children = list(node.children()) if node.is_open else []
            yield from self._rows(children[:_CHILDREN_SHOWN], depth + 1)
            if (more := len(children) - _CHILDREN_SHOWN) > 0:
                yield from self._rows([Node([f"… {more:,} more", *[""] * len(rest)])], depth + 1)

    def _table(self) -> Table:
        header, numeric = list(self.header), list(self.numeric)
        if self.bar_after is not None:
            header.insert(self.bar_after + 1, "")
            numeric = [column + (column > self.bar_after) for column in numeric]
        return Table(header, self._rows(self.nodes), numeric)

    def text(self, limit: int = 64) -> str:
        return self._table().text(limit)

    def html(self) -> Markup:
        return element("div", "", self._table().html(64), self.opened_html())

    def record(self) -> Record:
        columns = [{"title": title, "isNumeric": n in self.numeric} for n, title in enumerate(self.header)]
        nodes = list(map(_record_of, self.nodes))
        return {
            "kind": "tree",
            "columns": columns,
            "barAfter": self.bar_after,
            "nodes": nodes,
            "opened": self.opened,
            "search": self.search,
        }


def _sort_key(cell: object) -> float | str | None:
    if not isinstance(cell, Number):
        return plain(cell)
    return None if cell.value is None or not math.isfinite(cell.value) else float(cell.value)


def _record_of(node: Node) -> Record:
    return {
        "cells": [escape(cell.shown if isinstance(cell, Number) else cell) for cell in node.cells],
        "keys": list(map(_sort_key, node.cells)),
        "share": node.share,
        "note": node.note,
        "leaf": node.leaf,
        "mark": node.mark,
        "children": list(map(_record_of, node.children())),
        "isOpen": node.is_open,
    }
