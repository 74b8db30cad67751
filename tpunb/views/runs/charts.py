"""The charts of one run, or of several on shared axes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpunb.model.units import count_of
from tpunb.run_log.snapshot import Snapshot, Trace
from tpunb.views.drawing.canvas import PAGE_WIDTH, Canvas, pictures
from tpunb.views.drawing.curves import DASHES, Axis, Curve, Pen, draw_chart, draw_legend
from tpunb.views.live.page import Record
from tpunb.views.runs.wording import losses_first, rank_noun
from tpunb.views.view import LINE_COLOURS, Markup, Part, host_colour, joined, line, muted

_PANELS, _HOST_CURVES = 12, 16
_STEP_TIME = "step time (ms), without compiling"
_SPIKE = 10  # times the median
_SAMPLE_SIZE = 500


class Line(NamedTuple):
    id: str
    pen: Pen
    trace: Trace
    parts_at: int | None = None  # the step at which it parts from the first run's


class Chart(NamedTuple):
    title: str
    lines: Sequence[Line]

    def is_log(self) -> bool:
        """Whether all values are positive, and a few of them would flatten the rest on a linear scale."""
        highest, samples = 0.0, []
        for values in (curve.trace.points[1] for curve in self.lines):
            if not np.isfinite(high := values.max()) or not np.isfinite(low := values.min()):
                values = values[np.isfinite(values)]
                low, high = values.min(initial=np.inf), values.max(initial=0)
            if low <= 0:
                return False
            highest = max(highest, float(high))
            samples.append(values[:: len(values) // _SAMPLE_SIZE + 1])
        sample = np.sort(np.concatenate(samples))
        return bool(sample.size and highest / _SPIKE > sample[sample.size // 2])

    def draw(self) -> Canvas:
        curves = [Curve(pen, trace.points[0], trace.points[1], parts_at) for _, pen, trace, parts_at in self.lines]
        return draw_chart(self.title, curves, Axis(least_step=1), Axis(is_log=self.is_log()))

    def record(self) -> Record:
        curves = [
            {"id": name, "pen": pen.name, "colour": pen.colour, "dashes": pen.dashes}
            | {"count": trace.points.shape[1], "revision": trace.revision, "partsAt": parts_at}
            for name, pen, trace, parts_at in self.lines
        ]
        return {"title": self.title, "isLog": self.is_log(), "curves": curves}


@dataclass(frozen=True)
class Charts(Part):
    metrics: Sequence[Chart]
    step_time: Chart | None
    pens: Sequence[Pen]  # the legend

    def _first(self, count: int) -> list[Chart]:
        return [*self.metrics[:count], *([self.step_time] if self.step_time else [])]

    def traces(self) -> dict[str, Trace]:
        return {name: trace for chart in self._first(len(self.metrics)) for name, _, trace, _ in chart.lines}

    def legend(self) -> list[Canvas]:
        return [draw_legend(self.pens, PAGE_WIDTH - 20)] if self.pens else []

    def panels(self) -> list[Canvas]:
        return [chart.draw() for chart in self._first(_PANELS - bool(self.step_time))]

    def html(self) -> Markup:
        more = len(self.metrics) + bool(self.step_time) - _PANELS
        note = line(muted(f"The live view has {count_of(more, 'more chart')}.")) if more > 0 else ""
        return joined(*(pictures(row) for row in (self.legend(), self.panels()) if row), note)

    def record(self) -> Record:
        charts = [chart.record() for chart in self._first(len(self.metrics))]
        return {"kind": "charts", "pens": [pen._asdict() for pen in self.pens], "charts": charts, "fresh": {}}


def _line(run: str, metric: str | None, pen: Pen, trace: Trace) -> Line:
    return Line(json.dumps([run, metric, trace.rank]), pen, trace)


def _step_time(runs: Mapping[str, Snapshot], pens: Mapping[str, Pen]) -> Chart | None:
    lines = [_line(name, None, pens[name], run.step_times) for name, run in runs.items() if run.step_times.points.size]
    return Chart(_STEP_TIME, lines) if lines else None


def charts_of_run(run: Snapshot) -> Charts:
    """Where hosts differ, each has a curve."""
    noun, charts = rank_noun(run.header), []
    pens: dict[int, Pen] = {}

    def pen_for(rank: int | None) -> Pen:
        if rank is None:
            return Pen("", LINE_COLOURS[0])
        return pens.setdefault(rank, Pen(f"{noun} {rank}", host_colour(rank), DASHES[rank % len(DASHES)]))

    for name in losses_first(run.metrics):
        traces = run.metrics[name]
        title = f"{name}, read from the output" if name in run.printed else name
        title += f" (the first {_HOST_CURVES} {noun}s)" * (len(traces) > _HOST_CURVES)
        charts.append(Chart(title, [_line("", name, pen_for(trace.rank), trace) for trace in traces[:_HOST_CURVES]]))
    return Charts(charts, _step_time({"": run}, {"": Pen("", "#7d848d")}), [pens[rank] for rank in sorted(pens)])


def charts_of_runs(runs: Mapping[str, Snapshot], partings: Mapping[tuple[str, str], int]) -> Charts:
    """Each run has one curve in a chart. Where its hosts differ, that is the first host's.

    `partings` has the step to mark for a run's metric.
    """
    pens = {}
    for position, name in enumerate(runs):
        turn, place = divmod(position, len(LINE_COLOURS))
        pens[name] = Pen(name if len(runs) > 1 else "", LINE_COLOURS[place], DASHES[(place + turn) % len(DASHES)])
    lines: dict[str, list[Line]] = {}
    for name, run in runs.items():
        for metric, traces in run.metrics.items():
            curve = _line(name, metric, pens[name], traces[0])
            lines.setdefault(metric, []).append(curve._replace(parts_at=partings.get((name, metric))))
    charts = [Chart(metric, lines[metric]) for metric in losses_first(lines)]
    return Charts(charts, _step_time(runs, pens), [pen for pen in pens.values() if pen.name])
