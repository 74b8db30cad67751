"""A profile's sentences."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence

from tpunb.model.stacks import Place
from tpunb.model.units import count_of, format_duration, list_some
from tpunb.profiling.analysis.findings import Finding
from tpunb.profiling.analysis.profile import Profile
from tpunb.profiling.analysis.records import HostSummary, Split
from tpunb.views.view import Markup, callout, code, element, line, muted, with_code

_LONGEST_CODE = 48
_ROUNDING = 1e-9  # a share below this is what is left of subtracting equal times
_DOING = {
    "compute": "computing",
    "copies": "waiting for copies between memories",
    "communication": "communicating",
    "input": "waiting for input",
    "idle": "idle",
}


def percent(share: float) -> str:
    return "<1%" if _ROUNDING < share < 0.0095 else f"{min(max(0, share), 1):.0%}"


def source(place: Place | None, longest: int = _LONGEST_CODE) -> Markup:
    """A line of code, after its file and its number. With a `longest` of 0, only those two."""
    if place is None:
        return muted("no known line")
    where = place.file_and_line
    if not (place.source and longest):
        return element("span", "", where)
    shown = place.source if len(place.source) <= longest else place.source[: longest - 1] + "…"
    return element("span", "", muted(f"{where}: "), code(shown))


def parts_of_step(hosts: Sequence[HostSummary]) -> dict[str, float]:
    """The split of these hosts' mean step, with the waits for copies apart from the rest of its compute."""
    copies = statistics.fmean(statistics.fmean(step.copying for step in host.steps) for host in hosts)
    parts = {"copies": copies} | Split.mean([host.split for host in hosts])._asdict()
    parts["compute"] -= copies
    return {name: parts[name] for name in _DOING}


def answer(profile: Profile, findings: list[Finding]) -> str:
    """Where the time went, what is wrong, and which operation costs the most."""
    if not profile.steps:
        return "No program ran on the devices, so there is nothing to divide up. Profile code that launches one."
    return " ".join(
        filter(None, [_time(profile, findings), *_faults(profile, findings), *_costliest(profile, findings)])
    )


def _time(profile: Profile, findings: list[Finding]) -> str:
    seconds = profile.split.seconds
    shares = sorted(
        ((part / (seconds or 1), name) for name, part in parts_of_step(profile.working).items()), reverse=True
    )
    parts = list_some([f"{percent(share)} {_DOING[name]}" for share, name in shares if share >= 0.0095], 4)
    parts, took = parts or "all of it idle", format_duration(seconds)
    if not profile.has_steps:
        if not (loss := next((host.loss for host in profile.working if host.loss), None)):
            return f"It took {took}: {parts}."
        whole = f": {loss.program} ran for {format_duration(loss.program_seconds)}" if loss.program else ""
        return f"The trace is cut short{whole}. Only {took} of it was recorded: {parts}."
    if longest := profile.outlier:
        typical = format_duration(profile.usual_seconds)
        took += f" on average (step {longest.number:,} takes {format_duration(longest.seconds)}, and most {typical})"
    took += " without compiling" * any(finding.kind == "recompiling" for finding in findings)
    return f"A step takes {took}: {parts}."


def _faults(profile: Profile, findings: list[Finding]) -> list[str]:
    if not findings:
        return []
    first, cost = findings[0], format_duration(findings[0].seconds)
    if first.kind == "recompiling":  # which is no part of the step's time
        sentences = [f"{first.headline}, which adds {cost}{' to an average step' * profile.has_steps}."]
    else:
        sentences = [f"{first.headline}, which costs {cost}{' a step' * profile.has_steps}."]
    if profile.late and first.kind != "late host":
        sentences.append(f"{profile.late.host.name.capitalize()} is late by {format_duration(profile.late.seconds)}.")
    return sentences


def _costliest(profile: Profile, findings: list[Finding]) -> list[str]:
    if not (total := sum(op.seconds for op in profile.ops)):
        return []
    op, categories = profile.ops[0], Counter[str]()
    for device in profile.devices:
        categories.update(device.categories)
    kind = ["a wait for a copy"] if op.category == "copy-done" else [op.category] * (op.category not in op.name)
    about = ", ".join([*kind, *([f"from {op.place.file_and_line}"] if op.place else [])])
    sentences = [
        f"The costliest operation is {op.name}{f' ({about})' if about else ''}, with {percent(op.seconds / total)} of "
        "the devices' work."
    ]
    category, seconds = categories.most_common(1)[0]
    if not findings and seconds > 1.01 * op.seconds:
        sentences.append(f"The costliest kind is {category}, with {percent(seconds / total)}.")
    return sentences


def losses(profile: Profile) -> list[str]:
    if not (hosts := [host.name for host in profile.working if host.loss]):
        return []
    return [
        f"Part of the trace is missing on {list_some(hosts)}: the profiler ran out of room, or the file was cut. The "
        "figures leave that time out. Profile fewer steps, and open the .xplane.pb file in preference to the JSON."
    ]


def finding_html(finding: Finding) -> Markup:
    where = [line(source(finding.place, 100))] if finding.place else []
    return callout(
        line(element("b", "", f"{finding.headline}. "), with_code(finding.problem)), *where, line(finding.remedy)
    )


def scope(profile: Profile) -> list[str]:
    """What was measured, and what was left out."""
    devices = sum(bool(device.categories) for device in profile.devices)
    where = f"{count_of(devices, 'device')} of {count_of(len({host.host for host in profile.hosts}), 'host')}"
    sentences = []
    if profile.has_steps:
        first, last = profile.steps[0].number, profile.steps[-1].number
        numbers = (
            f"step {first:,}" if first == last else f"{count_of(len(profile.steps), 'step')}, {first:,} to {last:,}"
        )
        sentences += [f"Measured over {numbers}, on {where}.", profile.working[0].step_meaning]
    elif profile.steps:
        sentences.append(f"Measured on {where}.")
    counted = {step.number for step in profile.steps}
    if left_out := [f"{number:,}" for number in profile.compiling_steps if number not in counted]:
        is_one = len(left_out) == 1
        sentences.append(
            f"{'Step' if is_one else 'Steps'} {list_some(left_out)} compiled, and {'is' if is_one else 'are'} left out."
        )
    elif profile.compiling_steps:
        sentences.append("Time spent compiling is left out.")
    if partial := {host.partial_step for host in profile.working if host.partial_step is not None} - counted:
        sentences.append(f"Step {min(partial):,} is left out, as no step before it shows when it began.")
    if profile.steps and (cell := profile.working[0].cell_seconds):
        share = sum(step.seconds for step in profile.steps) / cell
        if share + len(partial) * profile.split.seconds / cell < 0.5:
            sentences.append(
                f"The cell took {format_duration(cell)}, and what is measured here is {percent(share)} of it."
            )
    if profile.is_cpu and profile.steps:
        sentences.append("This is a CPU profile: its times are not those of a TPU.")
    return list(filter(None, sentences))
