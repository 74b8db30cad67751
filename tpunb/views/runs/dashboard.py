"""A run's dashboard."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpunb.model.hosts import name_hosts
from tpunb.model.units import count_of, format_bytes, format_duration, format_quantity
from tpunb.output.merge import line_item, merge
from tpunb.output.transcript import after_last_gap
from tpunb.protocol.outcomes import describe_dead_threads
from tpunb.run_log.figures import Figures, figures
from tpunb.run_log.history import History
from tpunb.run_log.series import Metric
from tpunb.views.pages import pieces
from tpunb.views.view import (
    LINE_COLOURS,
    MONO,
    Table,
    View,
    badge,
    callout,
    element,
    fold,
    host_colour,
    line,
    meter,
    muted,
    picture,
)

PANELS, _HOST_CURVES, _HOST_ROWS, _NOTES = 12, 16, 8, 6
STYLES = ("-", "--", "-.", ":")
_ALARM = "#d62f5b"


def _most_telling(history: History) -> dict[str, Metric]:
    """The metrics that there is room for. If there are more, losses come first."""
    names = list(history.metrics)
    if len(names) > PANELS:
        names.sort(key=lambda name: not name.lower().endswith("loss"))
    return {name: history.metrics[name] for name in names[:PANELS]}


def latest_values(history: History) -> dict[str, str]:
    latest = {}
    for name, metric in history.metrics.items():
        if values := sorted(curve[-1] for _, curve in metric.distinct().values()):
            low, high = f"{values[0]:.4g}", f"{values[-1]:.4g}"
            latest[name] = low if low == high else f"{low} to {high}"
    return latest


def steps_done(shown: Figures) -> str:
    if shown.done is None:
        return ""
    return count_of(shown.done, "step") if shown.stop is None else f"{shown.done:,} of {shown.stop:,} steps"


def rank_noun(header: dict[str, Any]) -> str:
    return "host" if header.get("hosts", header["ranks"]) == header["ranks"] else "rank"


def slice_title(header: dict[str, Any]) -> str:
    return ("simulated " if header["simulated"] else "") + header["slice"]


def state_title(history: History, state: str) -> str:
    """A run's state, which must not look like good news if one of its threads has died."""
    if history.dead_threads and state in ("running", "paused", "finished", "stopped"):
        return f"{state}, but a thread died"
    return state


class CurveCache:
    """Keeps the drawing of curves to a small share of the time, as it may share a machine with the run."""

    SHARE = 0.02

    def __init__(self) -> None:
        self._png: bytes | None = None
        self._version, self._due = -1, 0.0

    def get(self, history: History, stop: int | None, live: bool) -> bytes | None:
        if history.version != self._version and (not live or time.monotonic() >= self._due or not self._png):
            from tpunb.views.drawing.curves import Curve, draw_curves

            start = time.thread_time()
            panels = {}
            for name, metric in _most_telling(history).items():
                distinct = list(metric.distinct().items())
                panels[name] = [
                    Curve(
                        steps,
                        values,
                        host_colour(rank) if len(distinct) > 1 else LINE_COLOURS[0],
                        f"{rank_noun(history.header)} {rank}",
                        STYLES[rank % 4 if len(distinct) > 1 else 0],
                    )
                    for rank, (steps, values) in distinct[:_HOST_CURVES]
                ]
            if history.timings:
                steps, seconds, _, compiling = history.timings[min(history.timings)].columns()
                panels["step time (ms), without compiling"] = [
                    Curve(steps[compiling == 0], 1e3 * seconds[compiling == 0], "#7d848d")
                ]
            self._png = draw_curves(panels, stop if live else None) if panels else None
            self._version = history.version
            self._due = time.monotonic() + min(10, max(1, (time.thread_time() - start) / self.SHARE))
        return self._png


class Dashboard(View):
    """A run's progress, curves, hosts and last output.

    Attributes:
        figures: Its progress as numbers, such as `done`, `step_seconds`, `stragglers` and `first_nan`.
    """

    def __init__(self, history: History, state: str, curves: CurveCache, with_output: bool = True) -> None:
        self.figures = figures(history)
        self._history, self._state, self._curves, self._with_output = history, state, curves, with_output

    def title(self) -> str:
        return f"{self._history.header['name']}: {state_title(self._history, self._state)}"

    def where(self) -> tuple[str, bool]:
        return slice_title(self._history.header), self._history.header["simulated"]

    def _timing(self) -> str:
        shown, header = self.figures, self._history.header
        parts = [steps_done(shown) or ("starting" if self._state == "running" and not self._history.metrics else "")]
        if self._state == "running" and shown.seconds_left is not None:
            parts.append(f"about {format_duration(math.ceil(shown.seconds_left))} left")
        elif shown.total_seconds:
            parts[0] += f" in {format_duration(shown.total_seconds)}"
        if seconds := shown.step_seconds:
            parts.append(f"{format_duration(seconds)} per step")
            if tokens := header.get("tokens_per_step"):
                parts.append(f"{format_quantity(tokens / seconds)} tokens/s")
            if flops := header.get("flops_per_step"):
                parts.append(f"{format_quantity(flops / seconds, ' ')}FLOP/s")
                if not header["simulated"] and header["peak_flops"]:
                    parts.append(f"{flops / seconds / header['peak_flops']:.1%} of the published peak")
        if shown.compile_seconds:
            parts.append(f"{format_duration(shown.compile_seconds)} compiling")
        return " · ".join(filter(None, parts))

    def _counters(self) -> str:
        """Describes the compilations and the CPU fallbacks, each as counted on the rank with the most."""
        ranks = self._history.counters.values()
        most = {name: max(counts.get(name, 0) for counts in ranks) for counts in ranks for name in counts}
        if not ranks:
            return ""
        compilations, timings = most.pop("compilations", 0), self._history.timings
        steps, _, _, compiling = timings[min(timings)].columns() if timings else np.zeros((4, 0))
        last = f", the last at step {steps[compiling > 0][-1]:,.0f}" if compiling.any() else ""
        fallbacks = ", ".join(
            f"{name} ×{count:,}" for name, count in sorted(most.items(), key=lambda pair: -pair[1])[:6]
        )
        return f"{count_of(compilations, 'compilation')}{last} · CPU fallbacks: {fallbacks or 'none'}"

    def _alarms(self) -> list[str]:
        alarms, shown = [], self.figures
        if shown.first_nan:
            alarms.append(f"{shown.first_nan[1]} at step {shown.first_nan[0]:,}.")
        if shown.stragglers:
            alarms.append(f"The others wait for {name_hosts(shown.stragglers, rank_noun(self._history.header))}.")
        if self._history.dead_threads:
            alarms.append(describe_dead_threads(self._history.dead_threads, rank_noun(self._history.header)))
        end = self._history.end or {}
        if self._with_output and end.get("state") == "failed":
            alarms.append(f"{end['error']}: {end['message']}")
        return alarms

    def _cautions(self) -> list[str]:
        paused = self._history.paused if self._state == "paused" else None
        return [*list(self._history.warnings.values())[:_NOTES], *([paused] if paused else [])]

    def _hosts(self) -> Table:
        waiting, memory = self.figures.waiting, self._history.memory
        ranks = sorted(waiting.keys() | memory.keys())
        if len(ranks) > _HOST_ROWS:  # those that wait least are the ones that hold the others up
            ranks.sort(key=lambda rank: waiting.get(rank, 1))
        rows, header = [], self._history.header
        noun, per_host = rank_noun(header), header["ranks"] // header.get("hosts", header["ranks"])
        for rank in ranks:
            used, capacity = memory.get(rank, (None, None))
            share = (
                (f"{waiting[rank]:.0%}", meter(waiting[rank], host_colour(rank // per_host)))
                if rank in waiting
                else ("unknown", "")
            )
            rows.append(
                (
                    badge(f"{noun} {rank}", host_colour(rank // per_host)),
                    *share,
                    format_bytes(used) + (f" of {format_bytes(capacity)}" if capacity else ""),
                )
            )
        return Table((noun.title(), "Waiting", "", "Device memory"), rows, numeric=(1, 3))

    def _output(self) -> str:
        output = self._history.last_output() if self._with_output else {}
        items = {rank: [line_item("stdout", text) for text in after_last_gap(lines)] for rank, lines in output.items()}
        return "\n".join([text for _, text in pieces(merge(items), self._history.header["ranks"] > 1)][-20:])

    def body_text(self) -> str:
        latest = ", ".join(f"{name} {value}" for name, value in latest_values(self._history).items())
        hosts = self._hosts().text(_HOST_ROWS) if self._hosts().rows else ""
        lines = [
            self._timing(),
            self._counters(),
            latest,
            *self._alarms(),
            *self._cautions(),
            *self._history.notes[-_NOTES:],
            hosts,
            self._output(),
        ]
        return "\n".join(filter(None, lines))

    def body_html(self) -> Sequence[object]:
        shown, history = self.figures, self._history
        bar = meter(shown.done / shown.stop, LINE_COLOURS[0], 200) if shown.done is not None and shown.stop else ""
        latest = [
            element("span", "margin-right:16px", muted(f"{name} "), element("b", "", value))
            for name, value in latest_values(history).items()
        ]
        png = self._curves.get(history, shown.stop, live=self._state == "running")
        more = len(history.metrics) - PANELS
        return [
            line(bar and element("span", "margin-right:10px", bar), self._timing()),
            line(self._counters()),
            line(*latest),
            *(callout(element("div", "white-space:pre-wrap", alarm), colour=_ALARM) for alarm in self._alarms()),
            *(callout(element("div", "white-space:pre-wrap", caution)) for caution in self._cautions()),
            picture(png, "A curve for each metric") if png else "",
            line(muted(f"{more} more metrics are recorded and not drawn.")) if more > 0 else "",
            self._hosts().html(_HOST_ROWS) if self._hosts().rows else "",
            *(line(muted(note)) for note in history.notes[-_NOTES:]),
            fold("Last output", element("div", f"{MONO};white-space:pre-wrap", text), is_open=True)
            if (text := self._output())
            else "",
        ]
