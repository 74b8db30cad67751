"""A profile's sentences."""

from __future__ import annotations

import statistics
from collections import Counter

from tpunb.model.stacks import Place
from tpunb.model.units import count_of, format_duration, list_some
from tpunb.profiling.analysis.findings import Finding
from tpunb.profiling.analysis.profile import Profile
from tpunb.views.view import Markup, callout, code, element, line, muted

_LONGEST_CODE = 48


def percent(share: float) -> str:
    return "<1%" if 0.0005 < share < 0.005 else f"{min(share, 1):.0%}"


def source(place: Place | None, longest: int = _LONGEST_CODE) -> Markup:
    """A line of code, after its file and its number."""
    if place is None:
        return muted("unknown")
    where = f"{place.file.strip('<>').rpartition('/')[2]}, line {place.line}"
    if not place.source:
        return element("span", "", where)
    shown = place.source if len(place.source) <= longest else place.source[: longest - 1] + "…"
    return element("span", "", muted(f"{where}: "), code(shown))


def answer(profile: Profile, findings: list[Finding]) -> str:
    """Where the time went, in at most three sentences."""
    if not profile.steps:
        return "No program ran on the devices, so there is nothing to divide up. Profile code that launches one."
    split = profile.split
    names = ("computing", "in communication that nothing hides", "waiting for input", "idle")
    shares = sorted(zip((part / (split.seconds or 1) for part in split), names), reverse=True)
    parts = [f"{percent(share)} {name}" for share, name in shares if share >= 0.005] or ["all of it idle"]
    subject = "A step takes" if profile.has_steps else "It took"
    spread = ""
    if longest := profile.outlier:
        typical = format_duration(statistics.median(step.seconds for step in profile.steps))
        spread = f" on average (step {longest.number:,} takes {format_duration(longest.seconds)}, and most {typical})"
    sentences = [f"{subject} {format_duration(split.seconds)}{spread}: {list_some(parts)}."]
    if findings:
        first = findings[0]
        sentences.append(
            f"{first.headline}, which costs {format_duration(first.seconds)}{' a step' * profile.has_steps}."
        )
        if profile.late and first.kind != "late host":
            sentences.append(
                f"{profile.late.host.name.capitalize()} is late by {format_duration(profile.late.seconds)}."
            )
    elif total := sum(op.seconds for op in profile.ops):
        categories: Counter[str] = Counter()
        for device in profile.devices:
            categories.update(device.categories)
        category, seconds = categories.most_common(1)[0]
        category += " (a wait for a copy, as from the host's memory)" * (category == "copy-done")
        sentences.append(
            f"The costliest kind of operation is {category}, with {percent(seconds / total)} of the devices' work."
        )
    return " ".join(sentences)


def finding_html(finding: Finding) -> Markup:
    where = [line(source(finding.place, 100))] if finding.place else []
    return callout(line(element("b", "", f"{finding.headline}. "), finding.problem), *where, line(finding.remedy))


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
    if profile.steps and (cell := profile.working[0].cell_seconds):
        share = sum(step.seconds for step in profile.steps) / cell
        if share < 0.5:
            sentences.append(
                f"The cell took {format_duration(cell)}, and what is measured here is {percent(share)} of it."
            )
    if profile.is_cpu and profile.steps:
        sentences.append("This is a CPU profile: its times are not those of a TPU.")
    return list(filter(None, sentences))
