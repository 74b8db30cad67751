"""Views that compare the plans for one call: on several types of slice, or on every mesh."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType
from tpunb.model.units import count_of, format_bytes, format_duration, format_quantity, list_some
from tpunb.planning.growth import Growth, last_line
from tpunb.planning.meshes import spell
from tpunb.planning.records import Indivisible
from tpunb.views.drawing.canvas import as_png
from tpunb.views.programs.plan import COLOURS, MFU, PlanView, span
from tpunb.views.programs.plan_chart import draw_plans
from tpunb.views.view import (
    MONO,
    Table,
    View,
    bold,
    callout,
    code,
    element,
    fold,
    line,
    muted,
    picture,
    unbroken,
)

_FITS = {True: "yes", None: "too close to call", False: "no"}
_PLAN_COLUMNS = ("Fits", "Memory needed, per device", "", "Likely time of a step", "Tokens/s", "MFU")
_TEXT_COLUMNS = ("Slice", "Mesh", "Fits")
_DETAILS_SHOWN = 5


def _wrapping(text: object, gap: str) -> object:
    """A cell that breaks only at the spaces that match `gap`, and only if its table would be too wide."""
    parts = re.split(f"({gap})", str(text))
    pieces = (part if part == " " else unbroken(part) for part in parts)
    return element("span", "white-space:normal", *pieces) if text else ""


def _mesh(mesh: object) -> object:
    return code(_wrapping(mesh, "(?<=,) "))


def _speed(plan: PlanView) -> tuple[str, str]:
    """The middles of the tokens per second and of the MFU."""
    if plan.fits is False or not (plan.tokens_per_second and plan.likely_seconds and plan.mfu):
        return "", ""
    low, high = plan.likely_seconds
    share = 2 * low / (low + high)
    return format_quantity(plan.tokens_per_second[1] * share), f"{plan.mfu[1] * share:.0%}"


def _cells(plan: PlanView, has_meter: bool = True) -> list[object]:
    """The cells of `_PLAN_COLUMNS`."""
    likely = "" if plan.fits is False else span(plan.likely_seconds, format_duration)
    need = _wrapping(f"{plan.need()} (has {format_bytes(plan.hbm_bytes)})", r" (?=\()")
    return [_FITS[plan.fits], need, plan.meter(30) if has_meter else "", _wrapping(likely, "(?<= to) "), *_speed(plan)]


def _without_empty_columns(header: Sequence[str], rows: list[list[object]]) -> Table:
    kept = [column for column in range(len(header)) if any(row[column] != "" for row in rows)]
    names = [header[column] for column in kept]
    right = [column for column, name in enumerate(names) if name not in _TEXT_COLUMNS]
    headings = [element("span", "white-space:normal", name) for name in names]
    return Table(headings, [[row[column] for column in kept] for row in rows], right)


class _Plans(View):
    """Several plans. It can be indexed and iterated like the list `plans`."""

    plans: list[PlanView]

    def __iter__(self) -> Iterator[PlanView]:
        return iter(self.plans)

    def __len__(self) -> int:
        return len(self.plans)

    def __getitem__(self, position: int) -> PlanView:
        return self.plans[position]

    def where(self) -> tuple[str, bool]:
        """Returns a note about the compiler, in place of the name of a slice."""
        return self.plans[0].where()

    def _cautions(self) -> list[str]:
        """What the plans warn of. Of warnings that differ only in their figures, the first plan's stands for all."""
        found: dict[str, str] = {}
        for text in (text for plan in self.plans for text in plan.cautions()):
            found.setdefault(re.sub(r"[0-9.]+( [KMGT]iB)?", "", text), text)
        return list(found.values())

    def _sources(self) -> str:
        what = "Times and memory are" if self.plans[0].compiler == "cpu" else "Times are"
        unknown = list(dict.fromkeys(name for plan in self.plans for name in plan.unknown_kernels))
        notes = [f"{what} estimated{f', without {list_some(unknown)}' if unknown else ''}."]
        notes.append("What a device has is its memory (HBM) less what the TPU's runtime keeps.")
        return " ".join(notes + [MFU] * any(plan.tokens_per_second for plan in self.plans))


class ComparisonView(_Plans):
    """The plans for one call on several types of slice. It can be indexed and iterated like the list `plans`.

    Attributes:
        plans: A PlanView for each type of slice.
        smallest: The plan that fits on the fewest chips, or None if no plan fits. In a tie, it is the plan with the
            least memory per device.
    """

    def __init__(self, plans: list[PlanView]) -> None:
        self.plans = plans
        fitting = (plan for plan in plans if plan.fits)
        self.smallest = min(fitting, key=lambda plan: (plan.type.chips, plan.hbm_bytes), default=None)

    def title(self) -> str:
        if self.smallest:
            return f"The smallest that fits is {self.smallest.type.name}"
        return "None of these is sure to fit" if any(plan.fits is None for plan in self) else "None of these fits"

    def _table(self) -> Table:
        rows = [
            [
                unbroken(bold(plan.type.name) if plan is self.smallest else plan.type.name),
                plan.type.chips,
                _mesh(plan.mesh),
                *_cells(plan),
            ]
            for plan in self.plans
        ]
        return _without_empty_columns(("Slice", "Chips", "Mesh", *_PLAN_COLUMNS), rows)

    def _notes(self) -> list[str]:
        return [
            *dict.fromkeys(str(plan.growth) for plan in self.plans if plan.growth),
            *self._cautions(),
            self._sources(),
        ]

    def body_text(self) -> str:
        return "\n".join([self._table().text(), *self._notes()])

    def body_html(self) -> Sequence[object]:
        details = (fold(plan.title(), *plan.body_html()) for plan in self.plans)
        *notes, sources = self._notes()
        return [self._table().html(), *map(line, notes), line(muted(sources)), *details]


@dataclass(frozen=True)
class Failure:
    """A mesh for which there is no plan."""

    type: SliceType
    mesh: dict[str, int]
    error: TpunbError


def _rank(plan: PlanView) -> tuple[float, ...]:
    if plan.fits is False or plan.likely_seconds is None:
        return 2, plan.peak_bytes / plan.hbm_bytes
    seconds = float(f"{sum(plan.likely_seconds):.3g}")  # a smaller difference means nothing
    return plan.fits is None, seconds, _traffic(plan)


def _traffic(plan: PlanView) -> int:
    return sum(op.total_bytes for op in plan.ops)


class SearchView(_Plans):
    """The plans for one call on every mesh, best first. It can be indexed and iterated like the list `plans`.

    Attributes:
        plans: A PlanView for each mesh. Those that fit come first, by likely time and then by traffic. Those that are
            too close to call follow in the same order, and then those that are too big.
        best: The first plan, or None if no plan fits.
        cheapest: The plan that fits with the fewest chip-seconds per step, or None.
        mesh_code: The code that builds the best plan's mesh, or None.
        failures: The meshes that could not be planned, each with `.type`, `.mesh` and `.error`.
        ruled_out: The same for the meshes over which an array's shape doesn't divide.
        untried: How many meshes were left when the search was interrupted.
    """

    def __init__(
        self,
        plans: list[PlanView],
        failures: list[Failure],
        untried: int,
        growth: Growth | None,
    ) -> None:
        self.plans, self.untried, self._growth = sorted(plans, key=_rank), untried, growth
        self.failures = [one for one in failures if not isinstance(one.error, Indivisible)]
        self.ruled_out = [one for one in failures if isinstance(one.error, Indivisible)]
        self._by_cost = sorted((plan for plan in self.plans if plan.fits), key=lambda plan: plan.chip_seconds or 0)
        self._has_types = len({plan.type for plan in plans} | {one.type for one in failures}) > 1
        self.best = self.plans[0] if self.plans[0].fits else None
        self.cheapest = next(iter(self._by_cost), None) if self._has_types else self.best
        self.mesh_code = self.best and _mesh_code(self.best)

    def title(self) -> str:
        if self.best:
            return f"The best mesh{' so far' * bool(self.untried)} is {self.best.mesh} on a {self.best.type.name}"
        verdict = "is sure to fit" if self.plans[0].fits is None else "fits"
        return f"No mesh{' so far' * bool(self.untried)} {verdict}"

    def _notes(self) -> list[str]:
        notes = []
        if self.untried:
            notes.append(f"Stopped, with {count_of(self.untried, 'mesh', 'meshes')} not yet tried.")
        if self.best and self._has_types and (cheapest := self.cheapest):
            which = (
                "It is also the cheapest"
                if cheapest is self.best
                else f"The cheapest is {cheapest.mesh} on a {cheapest.type.name}"
            )
            notes.append(f"{which}, at about {cheapest.chip_seconds:.3g} chip-seconds per step.")
        return [*notes, *([str(self._growth)] if self._growth else []), *self._cautions()]

    def _footnotes(self) -> list[str]:
        names = [f"{one.type.name} " * self._has_types + spell(one.mesh) for one in self.ruled_out]
        ruled_out = [f"Left out, as an array can't be split evenly over them: {list_some(names, 6)}."] if names else []
        cost = ["Chip-seconds are a step's time multiplied by the slice's chips, with their rank."] * self._has_types
        return [*ruled_out, " ".join([self._sources(), *cost])]

    def _row(self, number: int, plan: PlanView) -> list[object]:
        cost = ""
        if self._has_types and plan in self._by_cost:
            cost = f"{plan.chip_seconds:.3g} (#{self._by_cost.index(plan) + 1})"
        return [
            number,
            unbroken(plan.type.name) if self._has_types else "",
            bold(_mesh(plan.mesh)) if plan is self.best else _mesh(plan.mesh),
            *_cells(plan, has_meter=False),  # the chart has them
            _wrapping(cost, " "),
            format_bytes(_traffic(plan)) if plan.flops is not None and not self._has_types else "",  # no room for both
        ]

    def _table(self) -> Table:
        rows = [self._row(number, plan) for number, plan in enumerate(self.plans, 1)]
        table = _without_empty_columns(
            ("#", "Slice", "Mesh", *_PLAN_COLUMNS, "Chip-seconds", "Data in collectives"), rows
        )
        for one in self.failures:
            where = [*[unbroken(one.type.name)] * self._has_types, _mesh(spell(one.mesh).replace(",", ", "))]
            table.rows.append(["", *where, f"failed: {last_line(one.error)[:160]}"])
        return table

    def png(self) -> bytes:
        """Draws the likely time and the memory of the first few plans, as a PNG."""
        return as_png([draw_plans(self.plans)])

    def body_text(self) -> str:
        return "\n".join([*self._notes(), self._table().text(), *self._footnotes(), self.mesh_code or ""])

    def body_html(self) -> Sequence[object]:
        has_times = any(plan.likely_seconds for plan in self.plans)
        details = (
            fold(f"{number}. {plan.mesh} on a {plan.type.name}", *plan.body_html())
            for number, plan in enumerate(self.plans[:_DETAILS_SHOWN], 1)
        )
        return [
            *map(line, self._notes()),
            callout(element("div", f"{MONO};white-space:pre-wrap", self.mesh_code), colour=COLOURS[True])
            if self.best
            else "",
            self._table().html(),
            picture(self.png(), "The likely time and the memory of each mesh") if has_times else "",
            *(line(muted(text)) for text in self._footnotes()),
            *details,
        ]


def _mesh_code(plan: PlanView) -> str:
    names, explicit = plan.mesh.axis_names, plan.mesh.explicit
    kinds = ", ".join(f"jax.sharding.AxisType.{'Explicit' if name in explicit else 'Auto'}" for name in names)
    grid = f"create_device_mesh({plan.mesh.axis_sizes}, allow_split_physical_axes=True)"
    return (
        "from jax.experimental.mesh_utils import create_device_mesh\n"
        f"device_grid = {grid}\n"
        f"mesh = jax.sharding.Mesh(device_grid, {names}{f', ({kinds})' if explicit else ''})"
    )
