"""Several runs, listed or overlaid."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tpunb.model.units import count_of, format_duration
from tpunb.provenance.flags import telling_apart
from tpunb.provenance.record import Provenance
from tpunb.run_log.entries import Header
from tpunb.run_log.history import describe_damage
from tpunb.run_log.summary import Summary
from tpunb.views.drawing.canvas import as_png
from tpunb.views.live.page import Content
from tpunb.views.live.tree import Node, Number, Tree
from tpunb.views.live.view import LiveView
from tpunb.views.runs.charts import Charts, charts_of_runs
from tpunb.views.runs.feed import Feed, Frame, Source
from tpunb.views.runs.provenance import Difference
from tpunb.views.runs.wording import as_of, losses_first, rank_noun, slice_title, spell_span, state_badge, steps_done
from tpunb.views.view import LINE_COLOURS, MONO, Markup, badge, element, joined, line, muted, unbroken

_STATIC_ROWS, _METRIC_COLUMNS, _NAMES_IN_NOTE = 64, 8, 12
_FLAGS_IN_ROW, _FLAG_LETTERS, _OPEN_DIFFERENCES = 6, 30, 2
_NO_RUNS = "There are none yet. Start one with %%tpu_train."


class Listed(NamedTuple):
    """A run in the table. It is summed up only if its row is shown, as that reads its file."""

    name: str
    header: Header
    summary: Callable[[], Summary]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_IN_NOTE]) + ", …" * (len(names) > _NAMES_IN_NOTE)


def _flags_cell(run: Provenance, flags: Sequence[str]) -> Markup:
    """A line breaks only between two flags. Of a long one, such as a path, the end says the most."""
    if not run.is_known:
        return muted("unknown")
    half = _FLAG_LETTERS // 2
    short = [flag if len(flag) <= _FLAG_LETTERS else f"{flag[: half - 1]}…{flag[-half:]}" for flag in flags]
    words = [
        element("span", f"{MONO};font-size:12px;white-space:nowrap;margin-right:8px", flag)
        for flag in short[:_FLAGS_IN_ROW]
    ]
    words += [muted(f"and {len(flags) - _FLAGS_IN_ROW:,} more")] * (len(flags) > _FLAGS_IN_ROW)
    return joined(*[piece for word in words for piece in (" ", word)][1:])


def _row(run: Listed, summary: Summary, flags: Sequence[Markup], metrics: Sequence[str], has_slice: bool) -> Node:
    spans = map(summary.latest.get, metrics)
    day, hour = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.header["time"])).split()
    progress = element("span", "white-space:normal", steps_done(summary.done, summary.stop, summary.state))
    where = badge(slice_title(run.header), "#f5d76e") if run.header["simulated"] else slice_title(run.header)
    return Node(
        [
            run.name,
            *flags,
            state_badge(summary.state, summary.has_dead_threads, summary.is_damaged),
            Number(progress, summary.done),
            *(Number(spell_span(span), span[0]) if span else Number("", None) for span in spans),
            Number(format_duration(summary.step_seconds), summary.step_seconds),
            Number(joined(unbroken(day), " ", hour), run.header["time"]),
            *[where] * has_slice,
        ]
    )


class _Listing(NamedTuple):
    tree: Tree
    notes: list[str]
    has_running: bool


def _listing(runs: Sequence[Listed], has_slice: bool) -> _Listing:
    summaries = [run.summary() for run in runs]
    uses = Counter(metric for summary in summaries for metric in summary.latest)
    metrics = losses_first(metric for metric, _ in uses.most_common())
    shown, rest = metrics[:_METRIC_COLUMNS], metrics[_METRIC_COLUMNS:]
    records = [Provenance.of(run.header, summary.command) for run, summary in zip(runs, summaries)]
    flags = telling_apart(records)
    has_flags = any(flags)
    cells = [[_flags_cell(*pair)] * has_flags for pair in zip(records, flags)]
    header = ("Run", *["Flags that differ"] * has_flags, "State", "Progress", *shown, "Per step", "Started")
    rows = [_row(*row, shown, has_slice) for row in zip(runs, summaries, cells)]
    tree = Tree([*header, *["Slice"] * has_slice], rows, numeric=range(2 + has_flags, len(header) - 1))
    note = f"The table leaves out {count_of(len(rest), 'metric')}: {_some(rest)}. %tpu_watch RUN shows all of a run's."
    return _Listing(tree, [note] if rest else [], any(summary.state == "running" for summary in summaries))


class RunsView(LiveView):
    """A table of runs."""

    def __init__(self, runs: Sequence[Listed]) -> None:
        self._runs = runs
        self._slices = {(slice_title(run.header), run.header["simulated"]) for run in runs}
        self._first, self._made_at = _listing(runs[:_STATIC_ROWS], len(self._slices) > 1), time.time()

    def title(self) -> str:
        return "Runs"

    def where(self) -> tuple[str, bool]:
        """If the runs differ in that, it is a column instead."""
        return next(iter(self._slices)) if len(self._slices) == 1 else super().where()

    def heading(self) -> Markup:
        return joined(super().heading(), muted(as_of(self._made_at)) if self._first.has_running else "")

    def _notes(self, listing: _Listing) -> list[str]:
        notes = list(listing.notes)
        if more := len(self._runs) - len(listing.tree.nodes):
            notes.append(f"The live view and tpunb.runs() have {count_of(more, 'more run')}.")
        return notes

    def body_text(self) -> str:
        return "\n".join([self._first.tree.text(), *self._notes(self._first)]) if self._runs else _NO_RUNS

    def _parts(self, listing: _Listing) -> list[object]:
        if not self._runs:
            return [line(_NO_RUNS)]
        return [listing.tree, joined(*(line(muted(note)) for note in self._notes(listing)))]

    def body_html(self) -> Sequence[object]:
        return self._parts(self._first)

    def _is_moving(self) -> bool:
        return False

    def _frame(self) -> Frame:
        listing = self._first if len(self._runs) <= _STATIC_ROWS else _listing(self._runs, len(self._slices) > 1)
        return Frame(
            super().heading() if self._is_moving() else self.heading(), self._parts(listing), self._is_moving()
        )

    def content(self) -> Content:
        return Feed(self._frame)


class ComparisonView(RunsView):
    """What differed between runs, where their metrics part, and their curves on shared axes.

    Each later run is compared with the first.

    Attributes:
        first_step: The first step at which a metric differs, or None if none does. Only the steps that both runs have
            count, and metrics of time, speed and memory don't.
        metrics: The names of the metrics that were compared. If there are none, None doesn't mean that runs are equal.
        changes: What differed in flags, variables, code, commit, versions and slice. Each has `kind`, `name`, `before`,
            `after` and, for code, `diff`. What a run has no record of is a change of the kind `unknown`.
    """

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        self._overlaid = runs = {name: source.snapshot() for name, source in sources.items()}
        super().__init__([Listed(name, run.header, run.summary) for name, run in runs.items()])
        first, *others = runs
        self._differences = {name: Difference((first, name), runs[first], runs[name]) for name in others}
        found = self._differences.values()
        self.first_step = min((one.first.step for one in found if one.first), default=None)
        self.metrics = list(dict.fromkeys(metric for one in found for metric in one.agreement.compared))
        self.changes = [change for one in found for change in one.changes]

    def _notes(self, listing: _Listing) -> list[str]:
        notes = super()._notes(listing)
        for name, run in self._overlaid.items():
            if run.damaged_lines:
                notes.append(describe_damage(run.damaged_lines, f"{name}'s file"))
            if differing := [metric for metric, traces in run.metrics.items() if len(traces) > 1]:
                noun = rank_noun(run.header)
                notes.append(f"The {noun}s of {name} differ in {_some(differing)}. The first {noun}'s curve is drawn.")
        return notes

    def _charts(self) -> Charts:
        partings = {name: one.agreement.partings for name, one in self._differences.items()}
        marks = {(name, metric): at.step for name, found in partings.items() for metric, at in found.items()}
        return charts_of_runs(self._overlaid, marks)

    def body_text(self) -> str:
        return "\n\n".join([*(one.text() for one in self._differences.values()), super().body_text()])

    def _parts(self, listing: _Listing) -> list[object]:
        is_brief = len(self._differences) > _OPEN_DIFFERENCES
        leads = (
            one.html(LINE_COLOURS[position % len(LINE_COLOURS)], is_brief)
            for position, one in enumerate(self._differences.values(), 1)
        )
        return [joined(*leads), *super()._parts(listing), self._charts()]

    def _is_moving(self) -> bool:
        return any(run.is_going for run in self._overlaid.values())

    def content(self) -> Content:
        sources = self._sources
        return Feed(lambda: ComparisonView(sources)._frame())

    def png(self) -> bytes | None:
        """Returns the overlaid charts as one picture, or None if there are none."""
        charts = self._charts()
        return as_png([*panels, *charts.legend()], per_row=2) if (panels := charts.panels()) else None
