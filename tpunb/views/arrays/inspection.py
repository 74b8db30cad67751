"""Views of the values in an array or a pytree, device by device."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpunb.arrays import values
from tpunb.arrays.layout import Index, Layout, LayoutKind, bounds, format_index
from tpunb.arrays.summaries import ArrayPreview, ShardValues, Stats
from tpunb.arrays.trees import short_path
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import SliceInfo, name_hosts
from tpunb.model.units import count_of, format_bytes
from tpunb.views.arrays.mesh import NOTHING, describe_choice, device_options
from tpunb.views.controls import ExplorableView, Options
from tpunb.views.view import Table, callout, code, element, fold, host_badge, host_colour, line, muted, picture

_ALARM = "#d62f5b"
_COLUMNS = ("Min", "Max", "Mean", "Std", "NaN", "Inf")
_PROBLEMS_SHOWN = 8


def number(value: float) -> str:
    """Formats a statistic. NaN means that there were no finite values, so it is written as "none"."""
    if isinstance(value, int):
        return str(value)
    return "none" if math.isnan(value) else f"{value:.5g}"


def _cells(stats: Stats) -> list[object]:
    """Returns the statistics as table cells, in the order of `_COLUMNS`."""
    counts = [element("b", f"color:{_ALARM}", f"{n:,}") if n else 0 for n in (stats.nan, stats.inf)]
    return [*map(number, (stats.min, stats.max, stats.mean, stats.std)), *counts]


def _sentence(stats: Stats) -> str:
    """Returns the statistics as one line of text."""
    named = zip(("min", "max", "mean", "std"), (stats.min, stats.max, stats.mean, stats.std))
    finite = ", ".join(f"{name} {number(value)}" for name, value in named) if stats.finite else "no finite values"
    return f"{finite}; " + (f"{stats.nan:,} NaN, {stats.inf:,} Inf" if stats.nan or stats.inf else "no NaN or Inf")


@dataclass(frozen=True)
class Disagreement:
    """A part of an array whose replicas are not all equal."""

    index: Index
    groups: list[list[int]]  # each group has the devices that agree with each other; the largest group is first


def _find_disagreements(layout: Layout, shards: list[ShardValues]) -> list[Disagreement]:
    if layout.kind == LayoutKind.PER_HOST:  # the hosts' arrays are not replicas, so they may differ
        return []
    replicas_by_part: dict[tuple, list[ShardValues]] = {}
    for shard in shards:
        replicas_by_part.setdefault(bounds(shard.index, layout.shape), []).append(shard)
    found = []
    for replicas in replicas_by_part.values():
        groups = group_by_value({shard.device: shard.digest for shard in replicas})
        if len(groups) > 1:
            found.append(Disagreement(replicas[0].index, sorted(groups.values(), key=len, reverse=True)))
    return found


class InspectionView(ExplorableView):
    """Statistics of one array's values, with the devices that hold NaN, Inf or replicas that disagree.

    Attributes:
        stats: The statistics of the whole array: `.min`, `.max`, `.mean`, `.std`, `.nan` and `.inf`. Values that are
            replicated count once.
        devices: A dict from device id to the statistics of that device's shard.
        disagreements: The parts of the array whose replicas differ. Each has `.index`, and `.groups` of devices that
            agree with each other.
        name: The expression or path that names the array.
        layout: The array's shape, type and sharding.
        device: The id of the device chosen in the dropdown, or "" for none.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, name: str, layout: Layout, shards: list[ShardValues], resolution: int) -> None:
        self.info, self.name, self.layout = info, name, layout
        self._shards, self._resolution = sorted(shards, key=lambda shard: shard.device), resolution
        self._hosts = {device.id: device.host for device in info.devices}
        self.devices = {shard.device: shard.stats for shard in self._shards}
        # Only the first replica of each part has a patch, so each value counts once.
        self.stats = sum((shard.stats for shard in shards if shard.patch), Stats())
        self.disagreements = _find_disagreements(layout, shards)
        self.device: int | str = NOTHING

    def choices(self) -> dict[str, Options]:
        return {"device": device_options(self.info, self.devices)}

    def title(self) -> str:
        return f"{self.name}: {self.layout.type_name}, {self.layout.spec_name}"

    def _where(self, devices: list[int]) -> str:
        """Names the devices and their hosts."""
        return f"{name_hosts(devices, 'device')} ({name_hosts(self._hosts[device] for device in devices)})"

    def problems(self) -> list[str]:
        """Returns a sentence for each problem: NaN, Inf, or replicas that disagree."""
        found = []
        for kind in ("NaN", "Inf"):
            if devices := [device for device, stats in self.devices.items() if getattr(stats, kind.lower())]:
                found.append(f"{self.name} has {kind} on {self._where(devices)}.")
        for odd in self.disagreements:
            others = [device for group in odd.groups[1:] for device in group]
            found.append(
                f"Replicas of {self.name}{format_index(odd.index)} disagree: {self._where(others)} against "
                f"{name_hosts(odd.groups[0], 'device')}."
            )
        return found

    def _overall(self) -> str:
        """Returns the statistics of the whole array as text, with notes on how to read them."""
        notes = []
        if self.layout.dtype.startswith("complex"):
            notes.append("Complex values count by magnitude.")
        if self.layout.kind == LayoutKind.PER_HOST:
            notes.append("Over every host's own array.")
        if self.layout.replicas > 1 and not notes and not self.disagreements:
            notes.append("All replicas agree.")
        return " ".join([f"{_sentence(self.stats)}.", *notes])

    def _table(self) -> Table:
        troubled_first = sorted(self._shards, key=lambda shard: not (shard.stats.nan or shard.stats.inf))
        rows = (
            (shard.device, host_badge(self._hosts[shard.device]), code(format_index(shard.index)), *_cells(shard.stats))
            for shard in (troubled_first if len(self._shards) > 32 else self._shards)
        )
        return Table(("Device", "Host", "Slice", *_COLUMNS), rows, numeric=(0, *range(3, 9)))

    def body_text(self) -> str:
        return "\n".join([self._overall(), *_limited(self.problems()), self._table().text(32)])

    def heat_map(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two grids: the mean of each cell's finite values, and whether the cell holds NaN or Inf."""
        return values.heat_map(self.layout, (s.patch for s in self._shards if s.patch), self._resolution)

    def png(self) -> bytes:
        """Draws the heat map, and the chips that hold the array, as a PNG."""
        from tpunb.views.drawing.canvas import Canvas
        from tpunb.views.drawing.chips import ChipGrid
        from tpunb.views.drawing.heat import NOT_FINITE, draw_heat_map

        canvas, chosen = Canvas(), [self.device] if isinstance(self.device, int) else []
        draw_heat_map(canvas, self.layout, *self.heat_map(), chosen)
        marks = {}
        for device, stats in self.devices.items():
            if stats.nan or stats.inf:
                marks[device] = (NOT_FINITE, "×")
            else:
                marks[device] = (host_colour(self._hosts[device]), str(device))
        grid = ChipGrid(self.info, 270 if len(self.info.devices) <= 32 else 380)
        grid.draw(canvas, (canvas.width + 24, 0), "On the chips", marks, chosen)
        return canvas.png()

    def body_html(self) -> Sequence[object]:
        parts: list[object] = [line(self._overall()), *(callout(p, colour=_ALARM) for p in _limited(self.problems()))]
        if self.layout.shape and all(self.layout.shape):
            parts.append(picture(self.png(), self.title()))
            per_cell = math.prod(self.layout.shape) / math.prod(values.heat_shape(self.layout, self._resolution))
            if per_cell >= 1.5:
                parts.append(line(muted(f"Each cell is the mean of about {per_cell:,.0f} values.")))
        if isinstance(self.device, int) and self.device in self.devices:
            parts.append(line(f"{describe_choice(self.info, [self.device])}: {_sentence(self.devices[self.device])}"))
        return [*parts, fold("By device", self._table().html(), is_open=len(self.devices) <= 8)]


def _limited(problems: list[str]) -> list[str]:
    """Returns the first few problems. If there are more, a last line says how many were left out."""
    more = len(problems) - _PROBLEMS_SHOWN
    return problems if more <= 0 else [*problems[:_PROBLEMS_SHOWN], f"… and {more:,} more."]


class TreeInspectionView(ExplorableView):
    """Statistics of every array in a pytree.

    Attributes:
        leaves: A dict from each array's path to its InspectionView.
        stats: The statistics of all the floating-point and complex arrays together. If there are no such arrays, they
            cover every array.
        name: The expression that names the pytree.
        leaf: The path of the array chosen in the dropdown, or "" for none. It starts as the first array with a problem.
        device: The id of the device chosen in the dropdown, or "" for none.
    """

    info: SliceInfo

    def __init__(self, info: SliceInfo, name: str, leaves: dict[str, InspectionView]) -> None:
        self.info, self.name, self.leaves = info, name, leaves
        # Integers, such as step counts and PRNG keys, are so large that they would hide the weights.
        counted = [leaf for leaf in leaves.values() if re.search("float|complex", leaf.layout.dtype)] or leaves.values()
        self.stats = sum((leaf.stats for leaf in counted), Stats())
        prefix = "Floating-point arrays: " if len(counted) < len(leaves) else ""
        self._overall = f"{prefix}{_sentence(self.stats)}."
        problems = {path: leaf.problems() for path, leaf in leaves.items()}
        self._problems = {path: found for path, found in problems.items() if found}
        self.leaf: str = next(iter(self._problems), NOTHING)
        self.device: int | str = NOTHING

    def choices(self) -> dict[str, Options]:
        leaves = [("none", NOTHING), *((short_path(path), path) for path in self.leaves)]
        return {"leaf": leaves, "device": device_options(self.info, (device.id for device in self.info.devices))}

    def title(self) -> str:
        return f"{self.name}: {count_of(len(self.leaves), 'array')}"

    def _table(self) -> Table:
        troubled_first = sorted(self.leaves, key=lambda path: path not in self._problems)
        leaves = (self.leaves[path] for path in troubled_first)
        rows = ((code(leaf.name), code(leaf.layout.type_name), *_cells(leaf.stats)) for leaf in leaves)
        return Table(("Path", "Type", *_COLUMNS), rows, numeric=range(2, 8))

    def problems(self) -> list[str]:
        """Returns a sentence for each problem in any of the arrays."""
        return [problem for found in self._problems.values() for problem in found]

    def body_text(self) -> str:
        return "\n".join([self._overall, *_limited(self.problems()), self._table().text()])

    def body_html(self) -> Sequence[object]:
        parts: list[object] = [line(self._overall)]
        parts += [callout(problem, colour=_ALARM) for problem in _limited(self.problems())]
        parts.append(fold("By array", self._table().html(1000), is_open=len(self.leaves) <= 24))
        if self.leaf or self.device != NOTHING:
            leaf = self.leaves[self.leaf or next(iter(self.leaves))]
            leaf.device = self.device
            parts += [element("div", "margin-top:10px;font-weight:bold", leaf.title()), *leaf.body_html()]
        return parts


def summarise(info: SliceInfo, glimpses: list[ArrayPreview]) -> str:
    """Formats an array that spans hosts as NumPy would print it, under a line about its sharding.

    `glimpses` has the part of the array that each rank sent.
    """
    layout = glimpses[0].layout
    heading = (
        f"Array {layout.type_name}, {layout.spec_name} on {count_of(layout.device_count, 'device')} of "
        f"{info.title}, {format_bytes(layout.shard_bytes)} each"
    )
    wanted, edge = values.corner_positions(layout.shape)
    pieces = [piece for glimpse in glimpses for piece in glimpse.corners]
    if sum(piece.size for _, piece in pieces) != math.prod(map(len, wanted)) or not pieces:
        if not all(layout.shape):  # an empty array has no values to miss
            return heading
        return heading + "\n(its values are not ready, or are on hosts that didn't run this cell)"
    dtype = pieces[0][1].dtype
    corners = np.empty([len(positions) for positions in wanted], dtype if dtype.kind in "biufc" else np.float32)
    for index, piece in pieces:
        corners[index] = piece
    for dim, size in enumerate(layout.shape):
        if size > 2 * edge:  # NumPy prints "..." only if it leaves something out, so add a filler
            corners = np.insert(corners, edge, corners.take(0, dim), dim)
    lines = [heading, np.array2string(corners, 110, 4, separator=", ", threshold=0, edgeitems=edge)]
    known = [glimpse.stats for glimpse in glimpses if glimpse.stats]
    if len(known) == len(glimpses):
        lines.append(_sentence(sum(known, Stats())))
    return "\n".join(lines)
