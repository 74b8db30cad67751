"""Views of whether a call fits a type of slice, and what the call would cost there."""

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
    """Whether a call fits in the memory of a type of slice, and how long it would take there.

    If the program was too big to compile, `flops`, `seconds` and `bound` are None, and the lists are empty.

    Attributes:
        fits: Whether the program compiled, and its peak memory fits on a device.
        peak_bytes: The most memory that the call needs per device.
        hbm_bytes: The memory that one device has.
        memory: The parts of the peak, in bytes: `.arguments`, `.temporaries`, `.outputs` and `.donated`.
        flops: The FLOPs per device of the matrix products and convolutions.
        ops: The collectives, as in CommsView.
        unread: The instructions that could not be read. They are left out of all the figures.
        surprises: Messages about communication that is probably not intended.
        bounds: A dict from each limit on speed, such as "compute", to the least time in seconds that it allows.
        bound: The key of the longest time in `bounds`.
        seconds: The longest time in `bounds`. This is an estimated lower bound on the time of the call.
        type: The type of slice that the plan is for.
        mesh: The mesh that the call was compiled for.
    """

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
        """Returns a note about the compiler, in place of the name of a slice."""
        return f"compiled by {self._compiler}, not run", False

    def _need(self) -> str:
        need = f"{format_bytes(self.peak_bytes)} of {format_bytes(self.hbm_bytes)}"
        # The compiler stops early when a program is too big, so the real need may be higher.
        return need if self._report else f"at least {need}"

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
        lines = self._verdict()
        if not self.fits:
            lines.append(_REMEDY)
        lines.append(self._memory().text())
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

    def __iter__(self) -> Iterator[PlanView]:
        return iter(self.plans)

    def __len__(self) -> int:
        return len(self.plans)

    def __getitem__(self, position: int) -> PlanView:
        return self.plans[position]

    def title(self) -> str:
        return f"The smallest that fits is {self.smallest.type.name}" if self.smallest else "None of these fits"

    def where(self) -> tuple[str, bool]:
        """Returns a note about the compiler, in place of the name of a slice."""
        return self.plans[0].where()

    def _fits_cell(self, plan: PlanView) -> object:
        if plan is self.smallest:
            return element("b", "", "yes, smallest")
        return "yes" if plan.fits else "no"

    def _table(self) -> Table:
        rows = (
            (
                element("b", "", plan.type.name) if plan is self.smallest else plan.type.name,
                plan.type.chips,
                code(plan.mesh),
                plan._need(),
                plan._meter(70),
                self._fits_cell(plan),
                format_duration(plan.seconds),
                plan.bound or "",
            )
            for plan in self.plans
        )
        return Table(
            ("Slice", "Chips", "Mesh", "HBM per device", "", "Fits", "Step, at least", "Bound by"), rows, (1, 3, 6)
        )

    def body_text(self) -> str:
        return f"{self._table().text()}\nTimes are estimated."

    def body_html(self) -> Sequence[object]:
        details = (fold(plan.title(), *plan.body_html()) for plan in self.plans)
        return [self._table().html(), line(muted("Times are estimated.")), *details]
