"""A profile's tables: the hosts, the operations, the collectives and the compilations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from tpunb.model.stacks import Place
from tpunb.model.units import count_of, format_bytes, format_duration, format_quantity
from tpunb.profiling.analysis.profile import Profile
from tpunb.profiling.analysis.records import CollectiveTime, HostSummary, OpTime, Stall
from tpunb.profiling.notes import Compilation
from tpunb.views.live.tree import Node, Number, Tree
from tpunb.views.profiles.wording import parts_of_step, percent, source
from tpunb.views.view import ALARM, Markup, Table, code, element, joined, muted, plain, unbroken, with_code

Item = TypeVar("Item")
COLOURS = {"compute": "#6aaee6", "copies": "#7fcdb4", "communication": "#f5b35c", "input": "#e98ab4", "idle": "#c5cad1"}
_BAR_WIDTH = 130
_GROUPS_SHOWN, _OPS_SHOWN = 8, 25


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: defaultdict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _line_of(place: Place | None) -> Hashable:
    return place and (place.in_short.file if place.source else place.file, place.line)


def _box(colour: str, width: float, height: int) -> Markup:
    return element("span", f"display:inline-block;width:{width:.1f}px;height:{height}px;background-color:{colour}")


def _bar(parts: dict[str, float], longest: float) -> Markup:
    boxes = (_box(COLOURS[name], _BAR_WIDTH * part / longest, 13) for name, part in parts.items())
    return element("div", "white-space:nowrap;line-height:0", *boxes)


def hosts(profile: Profile) -> Table:
    """The late host comes first, so that a long table can't hide it."""
    longest = max(host.split.seconds for host in profile.working) or 1
    names = [name for name in COLOURS if name != "copies" or any(step.copying for step in profile.steps)]

    def row(host: HostSummary) -> list[object]:
        name: list[object] = [unbroken(host.name)]
        if host.machine and not host.slice_type and len(profile.hosts) > 1:
            name.append(muted(f" ({host.machine})"))
        if profile.late and host is profile.late.host:
            name.append(
                element("b", f"color:{ALARM}", " ", unbroken(f"late by {format_duration(profile.late.seconds)}"))
            )
        parts = parts_of_step([host])
        shares = (percent(parts[part] / (host.split.seconds or 1)) for part in names)
        return [element("span", "", *name), _bar(parts, longest), format_duration(host.split.seconds), *shares]

    keys = (unbroken(_box(COLOURS[name], 9, 9), f" {name.capitalize()}") for name in names)
    late_first = sorted(profile.working, key=lambda host: not (profile.late and host is profile.late.host))
    header = ("Host", "", "Step" if profile.has_steps else "Time", *keys)
    return Table(header, map(row, late_first if len(late_first) > 16 else profile.working), range(2, len(header)))


def stalls(profile: Profile) -> Table:
    """What Python did while the devices had nothing to do, as a mean over the hosts that did it for about as long."""
    least = 0.02 * profile.split.seconds
    every = [(host, stall) for host in profile.working for stall in host.stalls if stall.seconds > least]
    rows = []
    alike = _grouped(every, lambda pair: (pair[1].doing, _line_of(pair[1].place)))
    for group in (half for same in alike for half in _long_and_short(same)):
        seconds, (host, stall) = sum(stall.seconds for _, stall in group) / len(group), group[0]
        who = "all" if len(group) == len(profile.working) else host.name if len(group) == 1 else f"{len(group)} hosts"
        where = source(stall.place) if stall.place else ""
        rows.append((seconds, (unbroken(stall.doing), unbroken(who), format_duration(seconds), where)))
    rows.sort(key=lambda pair: -pair[0])
    header = ("Python was", "Hosts", unbroken("Per step" if profile.has_steps else "Time"), "At")
    return Table(header, (row for _, row in rows), (2,))


def _long_and_short(stalls: list[tuple[HostSummary, Stall]]) -> list[list[tuple[HostSummary, Stall]]]:
    longest = max(stall.seconds for _, stall in stalls)
    return _grouped(stalls, lambda pair: pair[1].seconds > longest / 2)


class Operations:
    """The operations as trees. Times are for one device, and for one step where the profile has only steps."""

    def __init__(self, profile: Profile) -> None:
        self._ops, self._chip = profile.ops, profile.chip
        self._total = sum(op.seconds for op in profile.ops) or 1
        self._has_speeds = any(op.flops or op.nbytes for op in profile.ops)
        self.time_heading, self.divisor = scale_of(profile)

    def by_category(self, wanted: str = "") -> Tree:
        groups = _grouped(self._matching(wanted), lambda op: op.category)
        return self._tree(
            "Category", groups, lambda op: op.category, lambda op: source(op.place, 32) if op.place else ""
        )

    def by_line(self, wanted: str = "") -> Tree:
        groups = _grouped(self._matching(wanted), lambda op: _line_of(op.place))
        return self._tree("Source line", groups, lambda op: source(op.place), lambda op: op.category)

    def _matching(self, wanted: str) -> list[OpTime]:
        def text_of(op: OpTime) -> str:
            return f"{op.name} {op.category} {plain(source(op.place, 1000))}".lower()

        return [op for op in self._ops if not wanted or wanted.lower() in text_of(op)]

    def _tree(
        self,
        title: str,
        groups: list[list[OpTime]],
        name: Callable[[OpTime], object],
        about: Callable[[OpTime], object],
    ) -> Tree:
        def node(label: object, ops: Sequence[OpTime], mark: str | None = None) -> Node:
            seconds = sum(op.seconds for op in ops)
            return Node([label, *self._figures(ops, seconds)], seconds / self._total, mark=mark)

        def opened(ops: list[OpTime]) -> list[Node]:
            shown, rest = ops[:_OPS_SHOWN], ops[_OPS_SHOWN:]
            nodes = [node(element("span", "", code(op.name), " ", muted(about(op))), [op], op.key) for op in shown]
            return [*nodes, node(muted(f"{len(rest):,} more, which the filter finds"), rest)] if rest else nodes

        def group_node(ops: list[OpTime]) -> Node:
            own = node(name(ops[0]), ops)
            return Node(own.cells, own.share, children=lambda: opened(ops))

        groups.sort(key=lambda ops: -sum(op.seconds for op in ops))
        nodes, rest = list(map(group_node, groups[:_GROUPS_SHOWN])), groups[_GROUPS_SHOWN:]
        if rest:
            others = node(muted(count_of(len(rest), "other")), [op for ops in rest for op in ops])
            nodes.append(Node(others.cells, others.share, children=lambda: map(group_node, rest[:100])))
        header = [title, self.time_heading, "Share", *(["Arithmetic", "Memory traffic"] if self._has_speeds else [])]
        return Tree(header, nodes, range(1, len(header)), bar_after=2, search="operation, category or line")

    def _figures(self, ops: Sequence[OpTime], seconds: float) -> list[Number]:
        figures = [
            Number(format_duration(seconds / self.divisor), seconds),
            Number(percent(seconds / self._total), seconds),
        ]
        if self._has_speeds:
            # The bytes of an asynchronous copy move while other operations run, and so have no speed of their own.
            moved = sum(op.nbytes for op in ops if not op.category.endswith(("-start", "-done")))
            figures.append(_speed(sum(op.flops for op in ops), seconds, self._chip.flops_per_second, "FLOP/s"))
            figures.append(_speed(moved, seconds, self._chip.bytes_per_second, "B/s"))
        return figures

    def peaks(self) -> str:
        flops, speed = self._chip.flops_per_second, self._chip.bytes_per_second
        if not (self._has_speeds and flops and speed):
            return "The trace doesn't give the chip's peak speeds." if self._has_speeds else ""
        return (
            f"In brackets are shares of the peaks of a {self._chip.name}: {format_quantity(flops, ' ')}FLOP/s, and "
            f"{format_quantity(speed, ' ')}B/s from HBM."
        )


def _speed(amount: float, seconds: float, peak: float | None, unit: str) -> Number:
    if not (amount and seconds):
        return Number("", None)
    of_peak = (
        muted(f" ({share:.0%})" if (share := amount / seconds / peak) > 1 else f" ({percent(share)})") if peak else ""
    )
    return Number(element("span", "", format_quantity(amount / seconds, " "), unit, of_peak), amount / seconds)


def scale_of(profile: Profile) -> tuple[str, int]:
    """A heading for the times of operations, and what their totals are divided by."""
    devices = [sum(bool(device.categories) for device in host.devices) for host in profile.working]
    if all(host.covers_only_steps for host in profile.working):
        return "Per step", sum(count * len(host.steps) for count, host in zip(devices, profile.working))
    return "Whole trace", sum(devices)


def collectives(profile: Profile) -> Table:
    _, divisor = scale_of(profile)
    has_estimates = any(one.estimate is not None for one in profile.collectives)

    def row(group: list[CollectiveTime]) -> list[object]:
        first, count, seconds = group[0], sum(one.count for one in group), sum(one.seconds for one in group)
        over = code(" × ".join(first.axes)) if first.axes else f"{first.members:,} devices" if first.members else ""
        return [
            joined(unbroken(first.kind), " ", element("div", "font-size:12px", source(first.place, 0))),
            unbroken(over),
            "" if first.nbytes is None else format_bytes(first.nbytes),
            f"{count / divisor:,.3g}" if count / divisor < 100 else f"{count / divisor:,.0f}",
            format_duration(seconds / count),
            *([format_duration(first.estimate)] if has_estimates else []),
            percent(sum(one.hidden_seconds for one in group) / (seconds or 1)),
            format_duration(sum(one.exposed_seconds for one in group) / divisor),
        ]

    groups = _grouped(
        profile.collectives, lambda one: (one.kind, one.axes, one.members, one.nbytes, _line_of(one.place))
    )
    groups.sort(key=lambda group: -sum(one.exposed_seconds for one in group))
    header = ["Kind and line", "Over", "Result", "Count", "Each", *["Estimated"] * has_estimates, "Hidden", "Exposed"]
    return Table(header, map(row, groups), range(2, len(header)))


def compilations(profile: Profile) -> Table:
    """Those that have a cause come first."""

    def row(one: Compilation) -> list[object]:
        cause = with_code(one.cause) if one.cause else muted("The first call." if is_known else "")
        return [code(one.function), format_duration(one.seconds), source(one.place) if has_places else "", cause]

    is_known = any(host.knows_causes for host in profile.hosts)
    has_places = any(one.place for one in profile.compilations)
    ranked = sorted(profile.compilations, key=lambda one: (not one.cause, -one.seconds * (not one.cause)))
    return Table(("Function", "Took", "Called at" * has_places, "Why" if is_known else ""), map(row, ranked), (1,))
