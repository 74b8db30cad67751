"""Several runs, listed or overlaid."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tpunb.model.units import format_duration
from tpunb.run_log.figures import figures
from tpunb.run_log.history import History
from tpunb.views.runs.dashboard import (
    PANELS,
    STYLES,
    latest_values,
    rank_noun,
    slice_title,
    state_title,
    steps_done,
)
from tpunb.views.view import (
    LINE_COLOURS,
    Table,
    View,
    badge,
    line,
    picture,
)


class RunsView(View):
    """A table of runs; with `overlay`, also their curves on shared axes."""

    def __init__(self, runs: dict[str, tuple[History, str]], overlay: bool) -> None:
        self._runs, self._overlay = runs, overlay

    def title(self) -> str:
        return "Runs"

    def _table(self) -> Table:
        latest = {name: latest_values(history) for name, (history, _) in self._runs.items()}
        metrics = list(dict.fromkeys(metric for values in latest.values() for metric in values))[:5]
        rows = []
        for name, (history, state) in self._runs.items():
            shown, header = figures(history), history.header
            where = badge(slice_title(header), "#f5d76e") if header["simulated"] else slice_title(header)
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(header["time"]))
            values = (latest[name].get(metric, "") for metric in metrics)
            progress = steps_done(shown), format_duration(shown.step_seconds)
            rows.append((name, state_title(history, state), started, where, *progress, *values))
        return Table(("Run", "State", "Started", "Slice", "Progress", "Per step", *metrics), rows, numeric=range(4, 11))

    def body_text(self) -> str:
        return self._table().text() if self._runs else "There are none yet. Start one with %%tpu_train."

    def body_html(self) -> Sequence[object]:
        if not self._runs:
            return [line(self.body_text())]
        png = self.png() if self._overlay else None
        return [self._table().html(), picture(png, "The runs' metrics, overlaid") if png else ""]

    def png(self) -> bytes | None:
        from tpunb.views.drawing.curves import Curve, draw_curves

        panels: dict[str, list[Curve]] = {}
        for position, (name, (history, _)) in enumerate(self._runs.items()):
            for metric, series in history.metrics.items():
                distinct = series.distinct()
                for rank, (steps, values) in list(distinct.items())[:1]:
                    label = f"{name} ({rank_noun(history.header)} {rank})" if len(distinct) > 1 else name
                    colour, style = LINE_COLOURS[position % len(LINE_COLOURS)], STYLES[position % len(STYLES)]
                    panels.setdefault(metric, []).append(Curve(steps, values, colour, label, style))
        return draw_curves(dict(list(panels.items())[:PANELS]), always_legend=True) if panels else None
