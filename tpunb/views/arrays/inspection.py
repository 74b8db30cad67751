"""The view of the values in an array, device by device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tpunb.arrays import trees, windows
from tpunb.arrays.cells import Cells
from tpunb.arrays.layout import Index, Layout, LayoutKind, Spans, bounds, format_index
from tpunb.arrays.summaries import LARGEST, PLACES_KEPT, Places, ShardValues, Stats
from tpunb.arrays.windows import Window
from tpunb.model.errors import TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import SliceInfo, name_devices, name_ranks
from tpunb.views.arrays import explorer
from tpunb.views.arrays.explorer import NOTHING, DeviceTable, Explorer
from tpunb.views.arrays.sharding import chip_grid
from tpunb.views.arrays.wording import COLUMNS, alarm, describe_stats, describe_terms, first_few, number, stats_cells
from tpunb.views.arrays.zooming import ReadWindow, Zoom
from tpunb.views.drawing import heat
from tpunb.views.drawing.canvas import Canvas, as_png
from tpunb.views.drawing.colours import NOT_FINITE
from tpunb.views.drawing.histogram import draw_histogram
from tpunb.views.live.page import Record
from tpunb.views.live.view import LiveView, menu, part_record, text_box
from tpunb.views.view import Table, code, fold, host_badge, line

_MODES = [("largest magnitude", "largest"), ("mean", "mean"), ("histogram", "histogram")]


@dataclass(frozen=True)
class Disagreement:
    """A part of an array whose replicas are not all equal."""

    index: Index
    groups: list[list[int]]  # each group has the devices that agree with each other; the largest group is first


def _find_disagreements(layout: Layout, shards: list[ShardValues]) -> list[Disagreement]:
    if layout.kind == LayoutKind.PER_HOST or all(shard.patch for shard in shards):  # it has no replicas
        return []
    replicas_by_part: dict[tuple[Spans, int], list[ShardValues]] = {}
    for shard in shards:
        part = bounds(shard.index_in_array, layout.shape), layout.term_by_device.get(shard.holder, 0)
        replicas_by_part.setdefault(part, []).append(shard)
    found = []
    for replicas in replicas_by_part.values():
        groups = group_by_value({shard.holder: shard.digest for shard in replicas})
        if len(groups) > 1:
            found.append(Disagreement(replicas[0].index_in_array, sorted(groups.values(), key=len, reverse=True)))
    return found


def _first_places(shards: list[ShardValues]) -> Places:
    found = {kind: {index for shard in shards for index in (shard.places or {}).get(kind, ())} for kind in NOT_FINITE}
    return {kind: sorted(indices)[:PLACES_KEPT] for kind, indices in found.items() if indices}


class InspectionView(LiveView):
    """Statistics of one array's values, with the devices that hold NaN, Inf or replicas that disagree.

    Attributes:
        stats: The statistics of the whole array, or of the slice that was asked for: `.min`, `.max`, `.mean`, `.std`,
            `.nan` and `.inf`. Replicas that are equal count once. For an unreduced array, they are those of
            its partial sums.
        places: A dict from `"NaN"`, `"+Inf"` and `"-Inf"` to the first indices of each that the array has.
        devices: A dict from device id to the statistics of that device's shard.
        disagreements: The parts of the array whose replicas differ. Each has `.index`, and `.groups` of devices that
            agree with each other.
        name: The expression or path that names the array.
        layout: The array's shape, type and sharding. For a slice, they are those of the array that was sliced.
        device: The id of the device that is outlined, or "" for none. You can set it before you show the view.
    """

    info: SliceInfo

    def __init__(
        self, info: SliceInfo, root: str, path: str, layout: Layout, shards: list[ShardValues], window: Window,
        read: ReadWindow | None = None, is_new_array: bool = False,
    ) -> None:  # fmt: skip
        self.info, self.name, self.layout = info, trees.short_path(path) or root, layout
        self._root, self._path, self._window, self._read, self._is_new_array = root, path, window, read, is_new_array
        self._shards = sorted(shards, key=lambda shard: shard.holder)
        self._is_on_devices = layout.kind != LayoutKind.CPU
        self.devices = {shard.holder: shard.stats for shard in self._shards} if self._is_on_devices else {}
        # Each value counts once: only the first replica of a part has a patch, and equal copies on hosts are one.
        self._counted = [shard for shard in self._shards if shard.patch]
        if not self._is_on_devices:
            self._counted = list({shard.digest: shard for shard in reversed(self._counted)}.values())
        self.disagreements = _find_disagreements(layout, self._shards) if self._is_on_devices else []
        self._distinct = self._counted + self._odd_replicas()
        self.stats = Stats.total(shard.stats for shard in self._distinct)
        self.device: int | str = NOTHING

    def _odd_replicas(self) -> list[ShardValues]:
        """One of each group of replicas that differ from the first replica of their part."""
        by_holder, first = {shard.holder: shard for shard in self._shards}, {shard.holder for shard in self._counted}
        return [by_holder[group[0]] for odd in self.disagreements for group in odd.groups if first.isdisjoint(group)]

    def title(self) -> str:
        return f"{self.name}: {self.layout.type_name}, {self.layout.spec_name}"

    @cached_property
    def places(self) -> Places:
        """The first indices of each kind of value that is not finite."""
        return _first_places(self._distinct)

    def _place_of_largest(self) -> tuple[int, ...] | None:
        holders = (shard for shard in self._counted if shard.stats.largest == self.stats.largest)
        return min((index for shard in holders for index in (shard.places or {}).get(LARGEST, ())), default=None)

    def _where(self, holders: Iterable[int]) -> str:
        if self._is_on_devices:
            return f"on {explorer.name_with_hosts(self.info, holders)}"
        return f"in the memory of {name_ranks(holders)}"

    def problems(self) -> list[str]:
        """Returns a sentence for each problem: NaN, Inf, or replicas that disagree."""
        if not (self.stats.nan or self.stats.inf or self.disagreements):
            return []
        found, name = [], trees.full_name(self._root, self._path)
        for kind in NOT_FINITE:
            if holders := [shard.holder for shard in self._shards if shard.stats.not_finite[kind]]:
                indices = self.places.get(kind, []) if self.layout.shape else []
                first = "first " * (self.stats.not_finite[kind] > len(indices))
                at = f", {first}at {', '.join(str(list(index)) for index in indices)}" if indices else ""
                found.append(f"{name} has {kind} {self._where(holders)}{at}.")
        for odd in self.disagreements:
            others = explorer.name_with_hosts(self.info, (device for group in odd.groups[1:] for device in group))
            found.append(
                f"Replicas of {name}{format_index(odd.index)} disagree: {others} against {name_devices(odd.groups[0])}."
            )
        return found

    def why_no_values(self) -> str:
        """Returns a few words on why the array's values were not read, and otherwise nothing."""
        return self.layout.why_no_values

    def _overall(self) -> str:
        """Returns the statistics of the whole array as text, with notes on how to read them."""
        if why := self.why_no_values():
            return f"No values were read. It is {why}."
        layout, notes = self.layout, []
        if self._window.spans != windows.whole(layout.shape):
            notes.append("This covers only the slice; indices are those of the whole array.")
        if self._is_new_array:
            notes.append("That index made a new array, so these devices are not those that hold the original.")
        if layout.dtype.startswith("complex"):
            notes.append("Complex values count by magnitude.")
        if layout.data_of:
            notes.append(f"These are the bits of the random keys {layout.data_of}.")
        if layout.is_offloaded:
            notes.append(f"It is in host memory ({layout.host_memory_kind}).")
        if layout.kind == LayoutKind.PER_HOST or (not self._is_on_devices and len(self._counted) > 1):
            notes.append("Over every host's own array.")
        elif self.disagreements:
            notes.append("This covers every replica that differs, and the picture has only the first.")
        elif layout.replicas > 1:
            notes.append("All replicas agree.")
        start = f"{describe_terms(layout)} Those numbers have " if layout.unreduced else ""
        return " ".join([f"{start}{describe_stats(self.stats)}.", *notes])

    def _table(self) -> DeviceTable | None:
        if not self.devices:
            return None
        hosts, shards = {device.id: device.host for device in self.info.devices}, self._shards
        if len(shards) > 32:
            shards = sorted(shards, key=lambda shard: not (shard.stats.nan or shard.stats.inf))
        rows = (
            (s.holder, host_badge(hosts[s.holder]), code(format_index(s.index_in_array)))
            + tuple(cell.shown for cell in stats_cells(s.stats))
            for s in shards
        )
        table = Table(("Device", "Host", "Slice", *COLUMNS), rows, numeric=(0, *range(3, 9)))
        return DeviceTable("By device", table, [[shard.holder] for shard in shards])

    def _largest(self) -> list[str]:
        index = self._place_of_largest()
        return [f"The largest in magnitude is {number(self.stats.largest)}, at {list(index)}."] if index else []

    def body_text(self) -> str:
        table = self._table()
        lines = [self._overall(), *self._largest(), *first_few(self.problems()), table.table.text(32) if table else ""]
        return "\n".join(lines)

    @cached_property
    def _zoom(self) -> Zoom:
        ranks = {device.id: device.rank for device in self.info.devices} if self._is_on_devices else {}
        pieces = [(ranks.get(s.holder, s.holder), bounds(s.index_in_array, self.layout.shape)) for s in self._counted]
        return Zoom(self._window, [shard.patch for shard in self._counted if shard.patch], pieces, self._read)

    def heat_map(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns two grids: the mean of each cell's finite values, and whether the cell holds NaN or Inf."""
        cells = self._zoom.cells(self._window)
        return cells.mean, cells.nan + cells.plus_inf + cells.minus_inf > 0

    def _describe(self) -> dict[int, str]:
        about = explorer.describe_devices(self.info, None, self.layout) if self.devices else {}
        return about | {device: f"{about[device]} · {describe_stats(stats)}" for device, stats in self.devices.items()}

    def _chips(self, chosen: list[int]) -> Canvas:
        marks = explorer.marks_of(self.info, self.devices, ())
        for device, stats in self.devices.items():
            flag = next((NOT_FINITE[kind] for kind, count in stats.not_finite.items() if count), None)
            marks[device] = marks[device]._replace(flag=flag)
        return chip_grid(self.info).draw("On the chips", marks, chosen)

    def _grid_record(self, picture: heat.HeatMap, cells: Cells) -> Record:
        """What the page needs to read a cell under the pointer, and to zoom."""
        window = picture.window
        where = {"spans": window.spans, "limits": self._window.spans, "plane": window.plane, "steps": window.steps}
        counts = {"NaN": cells.nan, "+Inf": cells.plus_inf, "-Inf": cells.minus_inf}
        numbers = {"mean": cells.mean, "min": cells.min, "max": cells.max, "counts": counts}
        several = f"among its {self.layout.partial_name}" if self.layout.unreduced else "as the hosts differ"
        reading = {"digits": self._digits(), "whySeveral": several}
        return {"box": picture.box, "shape": window.grid_shape, **reading, **where, **numbers}

    def _digits(self) -> int:
        return 16 if self.layout.dtype in ("float64", "complex128") or "int" in self.layout.dtype else 8

    def _chosen(self, marked: Spans | None) -> tuple[list[int], str]:
        """The devices to light, and what to say of them: those of a marked element, or else the chosen one."""
        if marked and self.devices:
            held = {shard.holder: bounds(shard.index_in_array, self.layout.shape) for shard in self._shards}
            found = [device for device, spans in held.items() if windows.overlap(spans, marked)]
            index = windows.format_spans(marked, self.layout.shape)
            return found, f"{index} is on {explorer.name_with_chips(self.info, found)}"
        if isinstance(self.device, int) and self.device in self.devices:
            return [self.device], self._describe()[self.device]
        return [], ""

    def _controls(self, window: Window, mode: str, marked: Spans | None) -> list[Record]:
        index_text = windows.format_spans(marked or window.spans, self.layout.shape)
        show = menu("mode", "Show", _MODES, mode)
        others = [*explorer.plane_menus(self.layout, window.plane), text_box("index", "Index", "all", index_text)]
        if self._zoom.refusal:
            return [show | {"offOptions": ["histogram"]}, *(control | {"isOff": True} for control in others)]
        return [show, *others]

    def _explorer(self, window: Window, mode: str = "largest", marked: Spans | None = None) -> Explorer:
        chosen, caption = self._chosen(marked)
        outlined = [] if marked else chosen  # the page itself lights the holders of an element
        links = [(f"{kind} at", index) for kind, indices in _first_places(self._counted).items() for index in indices]
        links += [("largest at", index)] if (index := self._place_of_largest()) else []
        more: Record = {"links": [{"label": f"{what} {list(i)}", "index": str(list(i))} for what, i in links]}
        if mode == "histogram":
            panel = draw_histogram(self._zoom.bins(window), heat.WIDTH, 250)
        else:
            hosts = {device.id: device.host for device in self.info.devices}
            picture = heat.HeatMap(self.layout, window, self._zoom.cells(window), mode == "mean", hosts)
            panel, more["grid"] = picture.draw(outlined, marked), self._grid_record(picture, picture.cells)
        hint = "Point at a value." + " Click, then scroll to zoom; drag to pan." * (not self._zoom.refusal)
        return Explorer(
            [panel, self._chips(outlined)] if self.devices else [panel],
            self._describe,
            hint="Point at a bar." if mode == "histogram" else hint,
            controls=self._controls(window, mode, marked),
            chosen=chosen,
            caption=caption,
            table=self._table(),
            more=more | {"refusal": self._zoom.refusal},
        )

    def _has_picture(self) -> bool:
        return bool(self.layout.shape and self._counted)

    def answer(self, question: str, arguments: Record) -> Record:
        if question == "open":
            window = (
                self._zoom.sharpest(Window(self._window.spans, self._window.plane)) if self._has_picture() else None
            )
            return {"heading": self.heading(), "parts": [part_record(part) for part in self._parts(window)]}
        text = arguments["index"].strip()
        spans = windows.parse_spans(text, self.layout.shape) if text else None
        window, marked = self._zoom.window(spans, explorer.chosen_plane(arguments, self._window.plane))
        mode = arguments["mode"]
        try:
            return self._explorer(window if mode == "histogram" else self._zoom.sharpest(window), mode, marked).record()
        except TpunbError:
            if not self._zoom.refusal:  # it may work later
                raise
        return self._explorer(self._window, "largest" if mode == "histogram" else mode).record()

    def png(self) -> bytes:
        """Draws the heat map, and the chips that hold the array, as a PNG."""
        return as_png(self._explorer(self._window).panels if self._has_picture() else [self._chips([])])

    def _parts(self, window: Window | None) -> list[object]:
        words = [line(" ".join([self._overall(), *self._largest()])), alarm(self.problems())]
        if window:
            return [*words, self._explorer(window)]
        table = self._table()
        return [*words, fold(table.title, table.table.html()) if table else ""]

    def body_html(self) -> Sequence[object]:
        return self._parts(self._window if self._has_picture() else None)
