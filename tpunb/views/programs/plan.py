"""The view of whether a call fits a type of slice, and what the call would cost there."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tpunb.model.units import format_bytes, format_duration, format_quantity, list_some
from tpunb.planning import costs, step_time
from tpunb.planning.growth import Growth
from tpunb.planning.records import Held, Plan
from tpunb.views.programs.comms import TrafficReport, source_line
from tpunb.views.view import (
    CAUTION,
    Markup,
    Table,
    View,
    badge,
    bold,
    callout,
    code,
    element,
    fold,
    joined,
    line,
    meter,
    muted,
    plain,
)

COLOURS = {True: "#2fa36b", None: CAUTION, False: "#d62f5b"}  # by whether a plan fits
_BADGES = {True: "#7fcf9f", None: "#f5d76e", False: "#f2a0b4"}  # paler, as they carry dark text
_VERDICTS = {True: "it fits", None: "too close to call", False: "too big"}
_REMEDY = "To need less, shard more of it, use a smaller batch or jax.checkpoint, or donate the state."
_ASK_LIBTPU = "It may need more than a device has, or less. Only the TPU's compiler, libtpu, can settle that."
_OPEN_LOOP = "The times hold for one turn of a loop whose length is unknown. Multiply its share by its turns."
_NARROW = "Products of int8, fp8 or less are timed as bf16. Some chips multiply those faster, even below the bound."
MFU = "MFU is the share of the chips' peak speed that goes into the model's own arithmetic."
_LARGEST_SHOWN = 5


def span(ends: tuple[float, float] | None, write: Callable[[float], str]) -> str:
    """Writes a range, such as `1.2 to 1.8 s`."""
    if ends is None:
        return "unknown"
    low, high = map(write, ends)
    if low.count(" ") == 1 and low.partition(" ")[2] == high.partition(" ")[2]:
        return high if low == high else f"{low.partition(' ')[0]} to {high}"
    return high if low == high else f"{low} to {high}"


class PlanView(View):
    """Whether a call fits in the memory of a type of slice, and how long it would take there.

    If the program was too big to compile, `flops`, `seconds` and `bound` are None, and `ops` is empty.

    Attributes:
        fits: Whether the peak memory fits on a device. It is None if that is too close to call.
        compiler: `"tpu"` if libtpu compiled the call, or `"cpu"` if it was partitioned here and the rest estimated.
        peak_bytes: The most memory that the call needs per device.
        peak_range: The least and the most that `peak_bytes` may be. With libtpu the two are equal.
        hbm_bytes: The memory that one device has.
        memory: The parts of the peak, in bytes: `.arguments`, `.temporaries`, `.outputs` and `.donated`. Without
            libtpu, `.temporaries` is an estimate within `.temporaries_range`.
        largest_arguments: The largest arguments on a device, each with `.name`, `.shape` and `.nbytes`.
        largest_temporaries: The same for the estimated temporaries at the peak, by their `.source` line.
        smallest_fit: If the call is too big, the smallest type of this generation that was found to fit, or None.
        flops: The FLOPs per device of the matrix products, the convolutions and the kernels that declare a cost.
        ops: The collectives, as in CommsView.
        unread: The instructions that could not be read. They are left out of all the figures.
        unknown_kernels: The custom kernels that declare no cost, and routines such as `cholesky`. Their computing is
            left out of all the times.
        surprises: Messages about communication that is probably not intended.
        bounds: A dict from each limit on speed, such as "compute", to the least time in seconds that it allows.
        bound: The key of the longest time in `bounds`.
        seconds: The longest time in `bounds`. This is an estimated lower bound on the time of the call.
        likely_seconds: The range, as (low, high), in which the time of the call probably lies; or None.
        chip_seconds: The middle of that range, times the number of chips.
        tokens_per_second: The range that follows from `likely_seconds`, if the tokens per step were given.
        mfu: The range of the share of the chips' peak speed that the model's own FLOPs use, as fractions.
        type: The type of slice that the plan is for.
        mesh: The mesh that the call was compiled for.
    """

    def __init__(self, plan: Plan, tokens_per_step: float | None = None, growth: Growth | None = None) -> None:
        self._plan, self.growth, traffic = plan, growth, plan.traffic
        self.type, self.mesh, self.memory = plan.type, plan.mesh, plan.memory
        self.fits, self.compiler = plan.fits, plan.compiler
        self.peak_bytes, self.peak_range, self.hbm_bytes = (
            plan.memory.peak,
            plan.memory.peak_range,
            plan.memory.capacity,
        )
        self.largest_arguments, self.largest_temporaries = (
            list(plan.estimate.arguments),
            list(plan.estimate.temporaries),
        )
        self.smallest_fit = growth.fitting.type if growth and growth.fitting else None
        self._report = traffic and TrafficReport(plan.type, traffic)
        self.ops, self.unread = (list(traffic.ops), list(traffic.unread)) if traffic else ([], [])
        self.unknown_kernels = list(traffic.unknown_kernels) if traffic else []
        self.flops = traffic.flops if traffic else None
        self.surprises = self._report.surprises if self._report else []
        self.bounds = costs.bounds(plan.type, traffic, plan.memory, plan.estimate.touched_bytes) if traffic else {}
        self.bound = max(self.bounds, key=self.bounds.__getitem__, default=None)
        self.seconds = self.bounds[self.bound] if self.bound else None

        self.likely_seconds = self.chip_seconds = self.tokens_per_second = self.mfu = None
        self._parts: dict[str, float] = {}
        if work := plan.estimate.work:
            efficiency = step_time.efficiency_of(plan.type.generation)
            self.likely_seconds = low, high = step_time.likely_seconds(work, efficiency, self.seconds or 0)
            self.chip_seconds, self._parts = (low + high) / 2 * plan.type.chips, step_time.parts(work, efficiency)
            at_peak = costs.compute_seconds(plan.type, plan.estimate.model_flops / plan.type.devices)
            self.mfu = (at_peak / high, at_peak / low) if low else None
            self.tokens_per_second = (
                (tokens_per_step / high, tokens_per_step / low) if tokens_per_step and low else None
            )

    def _subject(self) -> str:
        return f"Plan for {self.type.name} ({self.type.topology_name})"

    def title(self) -> str:
        return f"{self._subject()}: {_VERDICTS[self.fits]}"

    def title_html(self) -> Markup:
        verdict = badge(_VERDICTS[self.fits], _BADGES[self.fits])
        return element("b", "margin-right:10px", f"{self._subject()}: ", verdict)

    def where(self) -> tuple[str, bool]:
        """Returns a note about the compiler, in place of the name of a slice."""
        if self.compiler == "cpu":
            return f"estimated with {self._plan.made_by}, not run", False
        return f"compiled by {self._plan.made_by}, not run", False

    def need(self) -> str:
        # The compiler stops early when a program is too big, so the real need may be higher.
        return "at least " * (self._report is None) + span(self.peak_range, format_bytes)

    def meter(self, width: int) -> object:
        return meter(self.peak_bytes / self.hbm_bytes, COLOURS[self.fits], width)

    def _memory_line(self) -> Markup:
        share = "under 1%" if self.peak_range[1] < self.hbm_bytes / 100 else self.share()
        has = format_bytes(self.hbm_bytes)
        return joined("Each device needs ", bold(self.need()), f". That is {share} of the {has} that it can use.")

    def share(self) -> str:
        return span(self.peak_range, lambda nbytes: f"{nbytes / self.hbm_bytes:,.0%}")

    def capacity_note(self) -> str:
        generation = self.type.generation
        published = generation.device_bytes
        of_listed = f", out of {format_bytes(published)} in all" * (published > self.hbm_bytes)
        return f"On a {generation.name} device, programs may use {format_bytes(self.hbm_bytes)} of memory{of_listed}."

    def _advice(self) -> list[str]:
        if self.fits is None:
            return [f"{_ASK_LIBTPU} {_REMEDY}"]
        return [] if self.fits else [f"{self.growth or ''} {_REMEDY}".lstrip()]

    def cautions(self) -> list[str]:
        used, devices = len(self.mesh.device_ids), self.type.devices
        idle = [f"The call uses only {used} of the {devices} devices. Build its mesh from all of jax.devices()."]
        has_open_loops = bool(self._plan.traffic and self._plan.traffic.has_open_loops)
        times = [_OPEN_LOOP] * has_open_loops + [_NARROW] * self._plan.estimate.has_narrow_products
        return [*idle * (used < devices), *times * (self.fits is not False), *self._plan.notes]

    def _time_lines(self) -> list[Markup]:
        if self.fits is False or not self.bound:
            return []
        if not self.likely_seconds:
            return [joined(self._bound_line())]
        left_out = f" That leaves out {list_some(self.unknown_kernels)}." if self.unknown_kernels else ""
        likely = bold(span(self.likely_seconds, format_duration))
        lines = [joined("A step likely takes ", likely, f" on the mesh {self.mesh}.{left_out}")]
        if self.tokens_per_second:
            tokens, mfu = span(self.tokens_per_second, format_quantity), span(self.mfu, "{:.0%}".format)
            lines.append(joined(f"That is {tokens} tokens per second, and {mfu} of the chips' peak speed (MFU)."))
        return lines

    def _bound_line(self) -> str:
        limit = {"compute": "computing", "HBM traffic": "memory traffic"}.get(self.bound or "", self.bound)
        return f"A step can't take less than {format_duration(self.seconds)}, which is the time of its {limit} alone."

    def _time(self) -> Table | None:
        rows = [(name.capitalize(), format_duration(time)) for name, time in self._parts.items() if time >= 1e-9]
        return Table(("Part of a step", "Likely time"), rows, [1]) if rows and self.fits is not False else None

    def _memory(self) -> Table:
        memory, header = self.memory, ("Memory", "Per device", "")
        if self._report is None and self.compiler == "cpu":
            return Table(header, [("Arguments", format_bytes(memory.arguments), muted("these alone are too big"))], [1])
        temporaries = span(memory.temporaries_range or (memory.temporaries,) * 2, format_bytes)
        working = "arrays made on the way" + " (estimated)" * bool(memory.temporaries_range)
        rows = [
            ("Arguments", format_bytes(memory.arguments), ""),
            ("+ Temporaries", temporaries, muted(working)),
            ("+ Outputs", format_bytes(memory.outputs), ""),
            ("− Donated", format_bytes(memory.donated), muted("arguments whose room the outputs take")),
            ("= Peak", span(self.peak_range, format_bytes), ""),
        ]
        return Table(header, rows, [1])

    def _largest(self) -> list[Table]:
        def name(held: Held) -> object:
            return (
                source_line(held.source) if held.source else element("span", "word-break:break-word", code(held.name))
            )

        lists = {
            "Largest arguments": self.largest_arguments,
            "Largest temporaries (estimated)": self.largest_temporaries,
        }
        return [
            Table(
                (title, "Shape on a device", "Per device"),
                [(name(one), code(one.shape), format_bytes(one.nbytes)) for one in held[:_LARGEST_SHOWN]],
                [2],
            )
            for title, held in lists.items()
            if held
        ]

    def _lead(self) -> list[Markup]:
        """The answers that follow the memory's."""
        mesh = [] if self.likely_seconds and self.fits is not False else [joined(f"The mesh is {self.mesh}.")]
        return [
            *self._time_lines(),
            *mesh,
            *(self._report.costliest() if self._report and self.fits is not False else ()),
        ]

    def body_text(self) -> str:
        report, time = self._report, self._time()
        lead = [
            self._memory_line(),
            *self._lead(),
            *self._advice(),
            *self.cautions(),
            *(report.notes() if report else ()),
        ]
        return "\n\n".join(
            [
                "\n".join(map(plain, lead)),
                f"{self._memory().text()}\n{self.capacity_note()}",
                *(table.text() for table in self._largest() if not self.fits),
                *([f"{time.text()}\n{self._bound_line()}"] if time else ()),
                report.details_text() if report else "",
            ]
        )

    def body_html(self) -> Sequence[object]:
        report, time = self._report, self._time()
        memory = [table.html() for table in (self._memory(), *self._largest())]
        return [
            line(element("span", "margin-right:10px", self.meter(90)), self._memory_line()),
            *map(line, self._lead()),
            *(callout(text, colour=COLOURS[self.fits]) for text in self._advice()),
            *map(callout, self.cautions()),
            *(report.warnings_html() if report else ()),
            fold("What takes the memory", *memory, is_open=not self.fits),
            fold("What takes the time", time.html(), line(self._bound_line())) if time else "",
            fold("The collectives", *report.details_html(is_open=False)) if report and self.ops else "",
            line(muted(self.capacity_note())),
        ]
