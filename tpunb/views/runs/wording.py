"""Words and badges that all views of runs share."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from tpunb.model.units import count_of, list_some
from tpunb.run_log.entries import Header
from tpunb.run_log.figures import Onset
from tpunb.run_log.snapshot import OUT_OF_REACH
from tpunb.run_log.summary import Span
from tpunb.views.view import NEUTRAL, Markup, badge, markup

_ONSETS_TOLD, _FLAGS_OFFERED = 3, 3
_LOOKS = {
    "running": ("#7db8e8", " ►"),
    "paused": ("#b8a5e8", " ‖"),
    "finished": ("#7fcf9f", " ✓"),
    "stopped": (NEUTRAL, " ■"),
    "failed": ("#f58fa8", " ✕"),
    "interrupted": ("#f5b35c", ""),
    "unfinished": ("#d9a88a", ""),
    OUT_OF_REACH: ("#e8d46a", ""),
}


def state_title(state: str, has_dead_threads: bool, is_damaged: bool = False) -> str:
    """A run's state, which must not look like good news if it has lost a thread or a part of its file."""
    flaw = "a thread died" if has_dead_threads else "its file is damaged" if is_damaged else ""
    return f"{state}, but {flaw}" if flaw and state in ("running", "paused", "finished", "stopped") else state


def state_badge(state: str, has_dead_threads: bool, is_damaged: bool = False) -> Markup:
    title = state_title(state, has_dead_threads, is_damaged)
    colour, sign = _LOOKS.get(state if title == state else "failed", _LOOKS["unfinished"])
    return markup(badge(title + sign, colour), title)


def describe_unfinished(header: Header) -> str:
    return (
        f"The run {header['name']} has no recorded end, and this notebook is not connected to it. It may still be "
        "running. Use the notebook that started it, or come back to its connection with: "
        + str(header.get("connect") or "%tpu_connect --name NAME")
    )


def as_of(moment: float) -> str:
    return time.strftime("as of %H:%M:%S", time.localtime(moment))


def steps_done(done: int | None, stop: int | None, state: str) -> str:
    """A run that has failed may have done so in the middle of its last step."""
    if done is None:
        return ""
    return (count_of(done, "step") if stop is None else f"{done:,} of {stop:,} steps") + " begun" * (state == "failed")


def spell_span(span: Span) -> str:
    low, high = (f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}" for value in span)
    return low if low == high else f"{low} to {high}"


def losses_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (not name.lower().endswith("loss"), "loss" not in name.lower()))


def rank_noun(header: Header) -> str:
    return "host" if header.get("hosts", header["ranks"]) == header["ranks"] else "rank"


def slice_title(header: Header) -> str:
    return ("simulated " if header["simulated"] else "") + header["slice"]


def describe_onsets(onsets: Sequence[Onset]) -> str:
    """Says when metrics stopped being finite. If there are many such steps, the first and those of losses are told."""
    metrics: dict[tuple[int, str], list[str]] = {}
    for step, metric, kind in onsets:
        metrics.setdefault((step, kind), []).append(metric)
    places = {metric: place for place, metric in enumerate(losses_first(one.metric for one in onsets))}
    first, *rest = metrics
    told = [first, *sorted(rest, key=lambda when: min(places[name] for name in metrics[when]))[: _ONSETS_TOLD - 1]]
    sentences = [
        f"{list_some(losses_first(metrics[step, kind]))} became {kind} at step {step:,}." for step, kind in sorted(told)
    ]
    return " ".join([*sentences, *["The charts mark the others."] * (len(metrics) > len(told))])


def describe_trackable(names: Sequence[str], stops_on_nan: bool, is_going: bool) -> str:
    """For a run that has no metric."""
    text = "This run has no metrics so far" if is_going else "This run recorded no metrics"
    if stops_on_nan:
        text += f", so --stop-on-nan {'has' if is_going else 'had'} nothing to watch"
    if not names:
        remedy = "Print the loss at least twice, or give it to tpunb.report."
        return f"{text}. {remedy} For the steps of a scan, use tpunb.report_steps."
    flags = " ".join(f"--track {name}" if "[" not in name else f'--track "{name}"' for name in names[:_FLAGS_OFFERED])
    others = f"\nYou could also track {', '.join(names[_FLAGS_OFFERED:])}." if names[_FLAGS_OFFERED:] else ""
    return f"{text}. To draw the loop's own variables, start it with:\n    {flags}{others}"
