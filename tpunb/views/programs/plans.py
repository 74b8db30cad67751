"""Whether a call fits a slice, and what it would cost there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tpunb.model.units import format_bytes, format_duration
from tpunb.planning import costs
from tpunb.planning.records import Plan
from tpunb.views.programs.comms import TrafficReport
from tpunb.views.view import Table, View, callout, code, element, fold, line, meter, muted

_FITS, _TOO_BIG = "#2fa36b", "#d62f5b"
_REMEDY = "Shard more of it, use a smaller batch or jax.checkpoint, donate the state, or take a larger slice."


class PlanView(View):
    """`.fits`, `.peak_bytes` and `.hbm_bytes` are of one device. `.seconds` is a lower bound, set by `.bound`."""

    def __init__(self, plan: Plan) -> None:
        self.type, self.mesh, self.memory, self._compiler = plan.type, plan.mesh, plan.memory, plan.compiler
        self.peak_bytes, self.hbm_bytes = plan.memory.peak, plan.memory.capacity
        traffic = plan.traffic
        self.fits = traffic is not None and self.peak_bytes <= self.hbm_bytes
        self._report = traffic and TrafficReport(plan.type, traffic)
        self.ops, self.unread = (list(traffic.ops), list(traffic.unread)) if traffic else ([], [])
        self.flops = traffic.flops if traffic else None
        self.surprises = self._report.surprises if self._report else []
        self.bounds = costs.bounds(plan.type, traffic, plan.memory) if traffic else {}
        self.bound = max(self.bounds, key=self.bounds.__getitem__, default=None)
        self.seconds = self.bounds[self.bound] if self.bound else None

    def title(self) -> str:
        return f"Plan for {self.type.name} ({self.type.topology_name}): {'it fits' if self.fits else 'too big'}"

    def where(self) -> tuple[str, bool]:
        return f"compiled by {self._compiler}, not run", False

    def _need(self) -> str:
        return f"{'' if self._report else 'at least '}{format_bytes(self.peak_bytes)} of {format_bytes(self.hbm_bytes)}"

    def _meter(self, width: int) -> object:
        return meter(self.peak_bytes / self.hbm_bytes, _FITS if self.fits else _TOO_BIG, width)

    def _verdict(self) -> list[str]:
        lines = [f"Each device needs {self._need()} of HBM ({self.peak_bytes / self.hbm_bytes:.0%}); mesh {self.mesh}."]
        if self.bound:
            lines.append(f"A step takes at least {format_duration(self.seconds)} (estimated), bound by {self.bound}.")
        return lines

    def _memory(self) -> Table:
        memory = self.memory
        sizes = (memory.arguments, memory.temporaries, memory.outputs, memory.donated, self.peak_bytes)
        return Table(
            ("Arguments", "+ Temporaries", "+ Outputs", "− Donated", "= Peak"), [[*map(format_bytes, sizes)]], range(5)
        )

    def body_text(self) -> str:
        lines = [*self._verdict(), *[_REMEDY] * (not self.fits), self._memory().text()]
        return "\n".join([*lines, "", self._report.text() if self._report else ""])

    def body_html(self) -> Sequence[object]:
        need, *rest = self._verdict()
        return [
            line(element("span", "margin-right:10px", self._meter(160)), need),
            self._memory().html(),
            "" if self.fits else callout(_REMEDY, colour=_TOO_BIG),
            *map(line, rest),
            *(self._report.html(is_open=False) if self._report else ()),
        ]


class ComparisonView(View):
    """`.plans` has one for each type, and `.smallest` is the one that fits on the fewest chips."""

    def __init__(self, plans: list[PlanView]) -> None:
        self.plans = plans
        fitting = (plan for plan in plans if plan.fits)
        self.smallest = min(fitting, key=lambda plan: (plan.type.chips, plan.hbm_bytes), default=None)

    def __iter__(self) -> Iterator[PlanView]:
        return iter(self.plans)

    def __len__(self) -> int:
        return len(self.plans)

    def __getitem__(self, position: int) -> PlanView:
        return self.plans[position]

    def title(self) -> str:
        return f"The smallest that fits is {self.smallest.type.name}" if self.smallest else "None of these fits"

    def where(self) -> tuple[str, bool]:
        return self.plans[0].where()

    def _table(self) -> Table:
        rows = (
            (
                element("b", "", plan.type.name) if plan is self.smallest else plan.type.name,
                plan.type.chips,
                code(plan.mesh),
                plan._need(),
                plan._meter(70),
                element("b", "", "yes, smallest") if plan is self.smallest else "yes" if plan.fits else "no",
                format_duration(plan.seconds),
                plan.bound or "",
            )
            for plan in self.plans
        )
        return Table(
            ("Slice", "Chips", "Mesh", "HBM a device", "", "Fits", "Step, at least", "Bound by"), rows, (1, 3, 6)
        )

    def body_text(self) -> str:
        return f"{self._table().text()}\nTimes are estimated."

    def body_html(self) -> Sequence[object]:
        details = (fold(plan.title(), *plan.body_html()) for plan in self.plans)
        return [self._table().html(), line(muted("Times are estimated.")), *details]
