"""The view of the values in every array of a pytree."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

from tpunb.arrays import trees
from tpunb.arrays.summaries import Stats
from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of, list_some
from tpunb.views.arrays.explorer import NOTHING
from tpunb.views.arrays.inspection import InspectionView
from tpunb.views.arrays.leaf_rows import name_with_count, type_cell
from tpunb.views.arrays.wording import COLUMNS, alarm, describe_stats, first_few, stats_cells
from tpunb.views.live.tree import Node, Tree
from tpunb.views.live.view import TreeView
from tpunb.views.view import Markup, element, joined, line, markup

_UNLIKE_FACTOR = 10  # a leaf is unlike its siblings if its values are this many times as large
_FOLDED_ABOVE = 12  # in a smaller tree, each leaf has a row of its own


def _why_left_out(leaf: InspectionView) -> str:
    """Why an array is no part of a tree's overall statistics. Its row has the details."""
    why = leaf.why_no_values() or (leaf.layout.partial_name if leaf.layout.unreduced else "")
    return re.split(r",| \(", why)[0]


class TreeInspectionView(TreeView):
    """Statistics of every array in a pytree.

    Attributes:
        leaves: A dict from each array's path to its InspectionView. It has NumPy's arrays too.
        stats: The statistics of all the floating-point and complex arrays together. If there are no such arrays, they
            cover every array.
        name: The expression that names the pytree.
        leaf: The path of the array that is drawn below the table, or "" for none. It starts as the first array with a
            problem, and you can set it before you show the view.
        device: The id of the device that is outlined in that picture, or "" for none.
    """

    info: SliceInfo
    leaves: dict[str, InspectionView]

    def __init__(self, info: SliceInfo, name: str, leaves: dict[str, InspectionView]) -> None:
        self.info, self.name, self.leaves = info, name, leaves
        # Integers, such as step counts and PRNG keys, are so large that they would hide the weights.
        with_values = [leaf for leaf in leaves.values() if not _why_left_out(leaf)]
        counted = [leaf for leaf in with_values if re.search("float|complex", leaf.layout.dtype)] or with_values
        self.stats = Stats.total(leaf.stats for leaf in counted)
        prefix = "Floating-point arrays: " if len(counted) < len(with_values) else ""
        self._overall = f"{prefix}{describe_stats(self.stats)}." if counted else "No array's values are counted."
        if left_out := [f"{leaf.name} ({why})" for leaf in leaves.values() if (why := _why_left_out(leaf))]:
            self._overall += f" Left out: {list_some(left_out)}."
        self._problems = {path: found for path, leaf in leaves.items() if (found := leaf.problems())}
        self.leaf: str = next(iter(self._problems), NOTHING)
        self.device: int | str = NOTHING

    def title(self) -> str:
        return f"{self.name}: {count_of(len(self.leaves), 'array')}"

    def problems(self) -> list[str]:
        """Returns a sentence for each problem in any of the arrays."""
        return [problem for found in self._problems.values() for problem in found]

    def _notes(self) -> dict[str, str]:
        """By the path of each array that should come first, what is the matter with it."""
        notes = {path: "replicas disagree" * bool(self.leaves[path].disagreements) for path in self._problems}
        siblings: dict[tuple[str, ...], dict[str, float]] = {}
        for path, leaf in self.leaves.items():
            if leaf.stats.finite and not leaf.layout.unreduced:
                siblings.setdefault(trees.pattern(path), {})[path] = abs(leaf.stats.largest)
        for sizes in siblings.values():
            usual = statistics.median(sizes.values())
            for path, size in sizes.items():
                if len(sizes) > 2 and size > _UNLIKE_FACTOR * usual > 0:
                    notes.setdefault(path, f"{size / usual:,.3g} times as large as its siblings")
        for path, leaf in self.leaves.items():
            if leaf.layout.unreduced and not notes.get(path):
                notes[path] = f"these figures are of its {leaf.layout.partial_name}"
        return notes | {path: why for path, leaf in self.leaves.items() if (why := leaf.why_no_values())}

    def _node(self, path: str, note: str = "") -> Node:
        leaf = self.leaves[path]
        numbers = [""] * len(COLUMNS) if leaf.why_no_values() else stats_cells(leaf.stats)
        name = trees.short_path(path) or leaf.name
        return Node([name_with_count(name, 1), type_cell(leaf.layout), *numbers], note=note, leaf=path)

    def _folded(self, row: trees.Row) -> Node:
        if row.count == 1:
            return self._node(row.members[0])
        stats = Stats.total(self.leaves[path].stats for path in row.members)
        cells = [name_with_count(row.path, row.count), type_cell(row.layout), *stats_cells(stats)]
        return Node(cells, children=lambda: map(self._node, row.members))

    def _opened(self) -> str | None:
        return self.leaf or (next(iter(self.leaves)) if self.device != NOTHING else None)

    def _opened_html(self) -> Markup:
        if (path := self._opened()) is None:
            return markup("")
        leaf = self.leaves[path]
        leaf.device = self.device
        return joined(element("div", "margin-top:10px;font-weight:bold", leaf.title()), *leaf.body_html())

    def _tree(self) -> Tree:
        notes = self._notes()
        nodes = [self._node(path, note) for path, note in notes.items()]
        rest = [(path, leaf.layout) for path, leaf in self.leaves.items() if path not in notes]
        if len(self.leaves) > _FOLDED_ABOVE:
            nodes += map(self._folded, trees.fold(rest))
        else:
            nodes += [self._node(path) for path, _ in rest]
        return Tree(("Path", "Type", *COLUMNS), nodes, range(2, 8), None, self._opened(), self._opened_html)

    def body_text(self) -> str:
        notes = [f"{self.leaves[p].name} is {note}." for p, note in self._notes().items() if note.endswith("siblings")]
        notes += [f"{leaf.name} is {leaf.layout.problem}." for leaf in self.leaves.values() if leaf.layout.problem]
        return "\n".join([self._overall, *first_few([*self.problems(), *notes]), self._tree().text()])

    def body_html(self) -> Sequence[object]:
        return [line(self._overall), alarm(self.problems()), self._tree()]
