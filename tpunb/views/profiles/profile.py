"""The view of a profile: the answer first, and then the evidence."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

from tpunb.model.hosts import SliceInfo
from tpunb.model.units import count_of, format_duration
from tpunb.profiling.analysis.findings import find
from tpunb.profiling.analysis.profile import Profile
from tpunb.views.live.page import Record
from tpunb.views.live.tree import Tree
from tpunb.views.live.view import LiveView
from tpunb.views.profiles import tables, wording
from tpunb.views.profiles.timeline import Timeline
from tpunb.views.view import Markup, Table, callout, element, line, muted

_ROWS_SHOWN = 16
_ABOUT_COLLECTIVES = "Hidden is the share in which it computed meanwhile, and Exposed is how long it waited."
_Section = tuple[str, Sequence[Table | Tree | Timeline], str]  # a heading, what is under it, and a remark


class ProfileView(LiveView):
    """Where the time went, in a profile that was taken or opened. All times are in seconds.

    Attributes:
        summary: Where the time went, in a few sentences.
        findings: What makes the steps slow, with the costliest first. Each is text that ends in a remedy, and has
            `.kind`, `.remedy`, and the `.seconds` that it costs in a step.
        straggler: The number of the host that the others wait for, or None.
        steps: The steps that count, each with `.number`, `.seconds` and `.split`, as means over the devices. A split
            has `.compute`, `.communication`, `.input` and `.idle`.
        devices: Each device, with `.name`, `.host`, `.categories` (a dict from name to seconds), `.compute_seconds`,
            `.collective_seconds` (during which it computed nothing) and `.idle_seconds`.
        ops: The operations, with the costliest first. Each has `.name`, `.program`, `.category`, `.source`
            (`file:line` or None), and `.seconds`, `.count`, `.flops` and `.nbytes`, which are sums over all devices.
        collectives: Each collective, with `.kind`, `.axes`, `.nbytes`, `.source` and the `.estimate` for one run; and
            `.count`, `.seconds`, `.hidden_seconds` and `.exposed_seconds`, which are sums over all devices.
        compilations: What was compiled meanwhile, each with `.function`, `.seconds`, `.place` and `.cause`.
        is_cpu: Whether the devices were CPUs.
        saved: The directory that the traces were saved in, or None.
    """

    def __init__(
        self,
        profile: Profile,
        subject: str,
        info: SliceInfo | None = None,
        notes: Sequence[str] = (),
        saved: Path | None = None,
    ) -> None:
        self._profile, self._subject, self.info, self.saved = profile, subject, info, saved
        self.devices, self.ops, self.steps, self.is_cpu = profile.devices, profile.ops, profile.steps, profile.is_cpu
        self.collectives, self.compilations = profile.collectives, profile.compilations
        self.straggler = profile.late.host.host if profile.late else None
        self.findings = find(profile)
        self.summary = wording.answer(profile, self.findings)
        self._scope = " ".join([*wording.scope(profile), *notes])
        warnings = dict.fromkeys(text[:300] for host in profile.hosts for text in host.warnings)
        self._warnings = [*wording.losses(profile), *list(warnings)[:3]]

    def title(self) -> str:
        return f"Profile of {self._subject}"

    def where(self) -> tuple[str, bool]:
        return super().where() if self.info else (self._profile.chip.name, self.is_cpu)

    @functools.cached_property
    def _sections(self) -> list[_Section]:
        profile, sections = self._profile, list[_Section]()
        if profile.steps:
            operations, stalls = tables.Operations(profile), tables.stalls(profile)
            sections.append(("", [tables.hosts(profile)], ""))
            if stalls.rows:
                sections.append(("While the devices were idle", [stalls], ""))
            sections.append(self._timeline())
            sections.append(
                ("Operations by category", [operations.by_category()], f"{self._scale()} {operations.peaks()}".strip())
            )
            if any(op.place for op in profile.ops):
                sections.append(("Operations by source line", [operations.by_line()], ""))
        if profile.collectives:
            remark = f"{self._scale()} {_ABOUT_COLLECTIVES} {self._about_estimates()}".strip()
            sections.append(("Collectives", [tables.collectives(profile)], remark))
        if profile.compilations:
            sections.append(("Compilations", [tables.compilations(profile)], ""))
        return sections

    def answer(self, question: str, arguments: Record) -> Record:
        # The page has only the costliest operations, so it asks for those that match its filter.
        if question != "search":
            return super().answer(question, arguments)
        operations = tables.Operations(self._profile)
        grouped = operations.by_category if arguments["title"] == "Category" else operations.by_line
        return grouped(arguments["wanted"]).record()

    def _scale(self) -> str:
        if all(host.covers_only_steps for host in self._profile.working):
            return "The figures are for one device in one step."
        devices = [device for device in self.devices if device.categories]
        seconds = sum(one.compute_seconds + one.collective_seconds + one.idle_seconds for one in devices) / len(devices)
        return f"The figures are for one device in the whole trace, of {format_duration(seconds)}."

    def _timeline(self) -> _Section:
        timeline, correction = Timeline(self._profile), self._profile.alignment.correction
        remarks = []
        if timeline.hosts_left_out:
            remarks.append(f"It leaves out {count_of(timeline.hosts_left_out, 'host')}.")
        if correction > 1e-6:
            remarks.append(
                f"The ends of collectives were used to correct clocks by up to {format_duration(correction)}."
            )
        heading = f"Step {timeline.number:,}" if self._profile.has_steps else "Timeline"
        return heading, [timeline], " ".join(remarks)

    def _about_estimates(self) -> str:
        if not (slice_type := self._profile.hosts[0].slice_type):
            return "Only a profile that tpunb takes has mesh axes and estimates."
        sentences = []
        if any(one.estimate is not None for one in self.collectives):
            sentences.append(f"The estimates are made as in %tpu_comms, for a {slice_type}.")
            sentences += ["The measured times are a CPU's."] * self.is_cpu
        if self.is_cpu and any(one.axes and one.estimate is None for one in self.collectives):
            sentences.append("CPUs send 16-bit floats as float32, so ask %tpu_comms for a TPU's sizes and times.")
        return " ".join(sentences)

    def _where_saved(self) -> list[str]:
        text = f"The traces are in {self.saved}, for xprof and TensorBoard. Perfetto opens timeline.json.gz there."
        return [text] if self.saved else []

    def body_text(self) -> str:
        blocks = [f"{self.summary}\n{self._scope}".strip(), *self._warnings, *self.findings]
        for heading, parts, remark in self._sections:
            if texts := [part.text(_ROWS_SHOWN) for part in parts if not isinstance(part, Timeline)]:
                blocks.append("\n".join(filter(None, [heading, "\n\n".join(texts), remark])))
        return "\n\n".join([*blocks, *self._where_saved()])

    def body_html(self) -> Sequence[object]:
        body: list[object] = [element("div", "font-size:15px;margin:4px 0", self.summary), line(muted(self._scope))]
        body += [*map(callout, self._warnings), *map(wording.finding_html, self.findings)]
        for heading, parts, remark in self._sections:
            body += [_heading(heading)] if heading else []
            body += [part.html(_ROWS_SHOWN) if isinstance(part, Table) else part for part in parts]
            body += [line(muted(remark))] if remark else []
        return [*body, *map(line, self._where_saved())]


def _heading(text: str) -> Markup:
    return element("div", "font-weight:bold;margin:14px 0 2px", text)
