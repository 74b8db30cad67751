"""Several runs, listed or overlaid."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tpunb.model.units import count_of, format_duration
from tpunb.run_log.entries import Header
from tpunb.run_log.snapshot import Snapshot
from tpunb.run_log.summary import Summary
from tpunb.views.drawing.canvas import as_png
from tpunb.views.live.page import Content
from tpunb.views.live.tree import Node, Number, Tree
from tpunb.views.live.view import LiveView
from tpunb.views.runs.charts import charts_of_runs
from tpunb.views.runs.feed import Feed, Frame, Source
from tpunb.views.runs.wording import as_of, losses_first, rank_noun, slice_title, spell_span, state_badge, steps_done
from tpunb.views.view import Markup, badge, joined, line, muted, unbroken

_STATIC_ROWS, _METRIC_COLUMNS, _NAMES_IN_NOTE = 64, 8, 12
_NO_RUNS = "There are none yet. Start one with %%tpu_train."


class Listed(NamedTuple):
    """A run in the table. It is summed up only if its row is shown, as that reads its file."""

    name: str
    header: Header
    summary: Callable[[], Summary]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_IN_NOTE]) + ", …" * (len(names) > _NAMES_IN_NOTE)


def _row(run: Listed, summary: Summary, metrics: Sequence[str]) -> Node:
    spans = map(summary.latest.get, metrics)
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.header["time"]))
    return Node(
        [
            run.name,
            state_badge(summary.state, summary.has_dead_threads),
            Number(steps_done(summary.done, summary.stop), summary.done),
            *(Number(spell_span(span), span[0]) if span else Number("", None) for span in spans),
            Number(format_duration(summary.step_seconds), summary.step_seconds),
            Number(unbroken(started), run.header["time"]),
            badge(slice_title(run.header), "#f5d76e") if run.header["simulated"] else slice_title(run.header),
        ]
    )


class _Listing(NamedTuple):
    tree: Tree
    notes: list[str]
    has_running: bool


def _listing(runs: Sequence[Listed]) -> _Listing:
    summaries = [run.summary() for run in runs]
    uses = Counter(metric for summary in summaries for metric in summary.latest)
    metrics = losses_first(metric for metric, _ in uses.most_common())
    shown, rest = metrics[:_METRIC_COLUMNS], metrics[_METRIC_COLUMNS:]
    header = ("Run", "State", "Progress", *shown, "Per step", "Started", "Slice")
    tree = Tree(header, [_row(*pair, shown) for pair in zip(runs, summaries)], numeric=range(2, len(shown) + 4))
    note = f"The table leaves out {count_of(len(rest), 'metric')}: {_some(rest)}. %tpu_watch RUN shows all of a run's."
    return _Listing(tree, [note] if rest else [], any(summary.state == "running" for summary in summaries))


class RunsView(LiveView):
    """A table of runs. If they were chosen by name, it also has their curves on shared axes."""

    def __init__(self, runs: Sequence[Listed], overlaid: Mapping[str, Snapshot], sources: Mapping[str, Source]) -> None:
        self._runs, self._overlaid, self._sources = runs, overlaid, sources
        self._first, self._made_at = _listing(runs[:_STATIC_ROWS]), time.time()

    def title(self) -> str:
        return "Runs"

    def heading(self) -> Markup:
        return joined(super().heading(), muted(as_of(self._made_at)) if self._first.has_running else "")

    def _notes(self, listing: _Listing) -> list[str]:
        notes = list(listing.notes)
        if more := len(self._runs) - len(listing.tree.nodes):
            notes.append(f"The live view and tpunb.runs() have {count_of(more, 'more run')}.")
        return notes

    def _differences(self) -> list[str]:
        notes = []
        for name, run in self._overlaid.items():
            if differing := [metric for metric, traces in run.metrics.items() if len(traces) > 1]:
                noun = rank_noun(run.header)
                notes.append(f"The {noun}s of {name} differ in {_some(differing)}. The first {noun}'s curve is drawn.")
        return notes

    def body_text(self) -> str:
        return "\n".join([self._first.tree.text(), *self._notes(self._first)]) if self._runs else _NO_RUNS

    def _parts(self, listing: _Listing) -> list[object]:
        if not self._runs:
            return [line(_NO_RUNS)]
        notes = joined(*(line(muted(note)) for note in self._notes(listing) + self._differences()))
        return [listing.tree, notes, *([charts_of_runs(self._overlaid)] if self._overlaid else [])]

    def body_html(self) -> Sequence[object]:
        return self._parts(self._first)

    def _frame(self) -> Frame:
        is_moving = any(run.is_going for run in self._overlaid.values())
        listing = self._first if len(self._runs) <= _STATIC_ROWS else _listing(self._runs)
        return Frame(super().heading() if is_moving else self.heading(), self._parts(listing), is_moving)

    def content(self) -> Content:
        sources = self._sources
        return Feed((lambda: overlay(sources)._frame()) if sources else self._frame)

    def png(self) -> bytes | None:
        """Returns the overlaid charts as one picture, or None if there are none."""
        charts = charts_of_runs(self._overlaid)
        return as_png([*panels, *charts.legend()], per_row=2) if (panels := charts.panels()) else None


def overlay(sources: Mapping[str, Source]) -> RunsView:
    runs = {name: source.snapshot() for name, source in sources.items()}
    return RunsView([Listed(name, run.header, run.summary) for name, run in runs.items()], runs, sources)
