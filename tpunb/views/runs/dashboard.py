"""A run's dashboard."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tpunb.model.hosts import name_hosts
from tpunb.model.units import count_of, format_bytes, format_duration, format_quantity
from tpunb.output.merge import line_item, merge
from tpunb.output.transcript import after_last_gap
from tpunb.protocol.outcomes import describe_dead_threads
from tpunb.run_log.history import describe_damage
from tpunb.run_log.snapshot import OUT_OF_REACH, Snapshot
from tpunb.views.live.page import Content
from tpunb.views.live.view import LiveView
from tpunb.views.pages import pieces
from tpunb.views.runs.charts import charts_of_run
from tpunb.views.runs.feed import Feed, Frame, Source
from tpunb.views.runs.gallery import Gallery
from tpunb.views.runs.provenance import what_it_was
from tpunb.views.runs.wording import (
    as_of,
    describe_onsets,
    describe_trackable,
    describe_unfinished,
    losses_first,
    rank_noun,
    slice_title,
    spell_span,
    state_badge,
    state_title,
    steps_done,
)
from tpunb.views.view import (
    ALARM,
    LINE_COLOURS,
    MONO,
    Markup,
    Table,
    View,
    badge,
    callout,
    element,
    fold,
    host_colour,
    joined,
    line,
    meter,
    muted,
    with_code,
)

_HOST_ROWS, _NOTES, _LATEST_SHOWN = 8, 6, 12
_NO_ANSWER = (
    "The cluster doesn't answer, so this may be out of date. It goes on by itself when the network is back. "
    "If the cluster has ended, run %tpu_connect again."
)
_WRAPPED = "white-space:pre-wrap"
_OUTPUT_STYLE = "max-height:12em;overflow:auto;display:flex;flex-direction:column-reverse"  # which shows its end


class Dashboard(LiveView):
    """A run's progress, curves, hosts and last output.

    Attributes:
        figures: Its progress as numbers, such as `done`, `step_seconds`, `seconds_left`, `stragglers` and `first_nan`.
    """

    def __init__(self, run: Snapshot, source: Source, with_output: bool = True) -> None:
        self.figures = run.figures
        self._run, self._source, self._with_output = run, source, with_output

    def _state(self) -> tuple[str, bool, bool]:
        return self._run.state, bool(self._run.dead_threads), bool(self._run.damaged_lines)

    def title(self) -> str:
        return f"{self._run.header['name']}: {state_title(*self._state())}"

    def title_html(self) -> Markup:
        name = element("b", "margin-right:4px", self._run.header["name"])
        return element("span", "margin-right:10px", name, " ", state_badge(*self._state()))

    def where(self) -> tuple[str, bool]:
        return slice_title(self._run.header), self._run.header["simulated"]

    def _as_of(self) -> str:
        """A static frame may be saved, and read long after."""
        return as_of(self._run.taken_at) if self._run.is_going else ""

    def heading(self) -> Markup:
        """A page's live form has another."""
        note = self._as_of() and f"a still picture, {self._as_of()}; %tpu_watch shows the run as it is now"
        return joined(super().heading(), note and element("span", "margin-left:10px", muted(note)))

    def content(self) -> Content:
        source, with_output = self._source, self._with_output
        actions = {"Pause": source.pause, "Resume": source.resume, "Stop": source.stop}
        return Feed(lambda: Dashboard(source.snapshot(), source, with_output)._frame(), actions)

    def _frame(self) -> Frame:
        buttons = {"running": ["Pause"] * self._run.can_pause + ["Stop"], "paused": ["Resume", "Stop"]}
        return Frame(super().heading(), self.body_html(), self._run.is_going, buttons.get(self._run.state, ()))

    def in_brief(self) -> View:
        """Returns how the run stands, without its charts, hosts and output."""
        return _Brief(self)

    def _timing(self) -> str:
        shown, header = self.figures, self._run.header
        is_starting = self._run.state == "running" and not (self._run.metrics or self._run.media)
        parts = [steps_done(shown.done, shown.stop, self._run.state) or ("starting" if is_starting else "")]
        if self._run.state == "running" and shown.seconds_left is not None:
            parts.append(f"about {format_duration(math.ceil(shown.seconds_left))} left")
        elif shown.total_seconds and shown.timed_steps == shown.done:
            parts[0] += f" in {format_duration(shown.total_seconds)}"
        elif shown.total_seconds:
            parts.append(
                f"this run made {count_of(shown.timed_steps, 'step')} in {format_duration(shown.total_seconds)}"
            )
        if seconds := shown.step_seconds:
            parts.append(f"{format_duration(seconds)} per {'usual ' * bool(shown.pace.long_steps)}step")
            if tokens := header.get("tokens_per_step"):
                parts.append(f"{format_quantity(tokens / seconds)} tokens/s")
            if flops := header.get("flops_per_step"):
                parts.append(f"{format_quantity(flops / seconds, ' ')}FLOP/s")
                if not header["simulated"] and header["peak_flops"]:
                    parts.append(f"{flops / seconds / header['peak_flops']:.1%} of the published peak")
        if long_steps := shown.pace.long_steps:
            counted = count_of(long_steps, "long step" if self._run.end else "recent long step")
            counted += " and the evaluations" * shown.pace.has_evaluations
            parts.append(f"{format_duration(shown.pace.mean)} per step with {counted}")
        elif shown.pace.has_evaluations:
            parts.append(f"{format_duration(shown.pace.mean)} per step with the evaluations")
        if shown.compile_seconds:
            parts.append(f"{format_duration(shown.compile_seconds)} compiling")
        return " · ".join(filter(None, parts))

    def _counters(self) -> str:
        """Describes the compilations and the CPU fallbacks, each as counted on the rank with the most."""
        ranks = self._run.counters
        most = {name: max(counts.get(name, 0) for counts in ranks) for counts in ranks for name in counts}
        if not ranks:
            return ""
        compilations, step = most.pop("compilations", 0), self.figures.last_compiling_step
        last = "" if step is None else f", the last at step {step:,}"
        fallbacks = ", ".join(
            f"{name} ×{count:,}" for name, count in sorted(most.items(), key=lambda pair: -pair[1])[:6]
        )
        return f"{count_of(compilations, 'compilation')}{last} · CPU fallbacks: {fallbacks or 'none'}"

    def _alarms(self) -> list[str]:
        alarms, shown = [], self.figures
        if shown.onsets:
            alarms.append(describe_onsets(shown.onsets))
        if shown.stragglers:
            alarms.append(f"The others wait for {name_hosts(shown.stragglers, rank_noun(self._run.header))}.")
        if self._run.dead_threads:
            alarms.append(describe_dead_threads(self._run.dead_threads, rank_noun(self._run.header)))
        if self._run.damaged_lines:
            alarms.append(describe_damage(self._run.damaged_lines))
        end = self._run.end or {}
        if self._with_output and end.get("state") == "failed":
            alarms.append(f"{end['error']}: {end['message']}")
        return alarms

    def _cautions(self) -> list[str]:
        offer = self._run.trackable and describe_trackable(*self._run.trackable, self._run.is_going)
        reach = {OUT_OF_REACH: _NO_ANSWER, "unfinished": describe_unfinished(self._run.header)}.get(self._run.state)
        return [*self._run.warnings[:_NOTES], *filter(None, [offer, self._run.paused, reach])]

    def _hosts(self) -> Table:
        waiting, memory = self.figures.waiting, self._run.memory
        ranks = sorted(waiting.keys() | memory.keys())
        if len(ranks) > _HOST_ROWS:  # those that wait least are the ones that hold the others up
            ranks.sort(key=lambda rank: waiting.get(rank, 1))
        rows, header = [], self._run.header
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
        titles = (
            noun.title(),
            "Waits for others",
            "",
            "Device memory" + ", most seen" * bool(self._run.end),
        )
        known = [0, *[1, 2] * bool(waiting), *[3] * bool(memory)] if self._run.end else range(4)
        cells = [[row[column] for column in known] for row in (titles, *rows)]
        return Table(cells[0], cells[1:], numeric=(1, 3))

    def _output(self) -> str:
        output = self._run.output if self._with_output else {}
        items = {rank: [line_item("stdout", text) for text in after_last_gap(lines)] for rank, lines in output.items()}
        return "\n".join([text for _, text in pieces(merge(items), self._run.header["ranks"] > 1)][-20:])

    def _gallery(self) -> Gallery:
        return Gallery(self._run.media, self._run.header["ranks"], rank_noun(self._run.header))

    def body_text(self) -> str:
        spans, printed = self._run.latest(), self._run.printed
        exact, read = (
            ", ".join(f"{name} {spell_span(span)}" for name, span in spans.items() if (name in printed) is is_printed)
            for is_printed in (False, True)
        )
        hosts = self._hosts().text(_HOST_ROWS) if self._hosts().rows else ""
        lines = [
            " · ".join(filter(None, [self._timing(), self._as_of()])),
            self._counters(),
            exact,
            read and f"Read from the output: {read}",
            self._gallery().text(),
            *self._alarms(),
            *self._cautions(),
            *self._run.notes[-_NOTES:],
            hosts,
            self._output(),
        ]
        return "\n".join(filter(None, lines))

    def _progress(self) -> Markup:
        shown = self.figures
        bar = meter(shown.done / shown.stop, LINE_COLOURS[0], 200) if shown.done is not None and shown.stop else ""
        return joined(line(bar and element("span", "margin-right:10px", bar), self._timing()), line(self._counters()))

    def _latest(self) -> Markup:
        spans, style = self._run.latest(), "display:inline-block;margin-right:16px"
        values = [
            element("span", style, muted(f"{name} "), element("b", "", spell_span(spans[name])))
            for name in losses_first(spans)
        ]
        first, rest = values[:_LATEST_SHOWN], values[_LATEST_SHOWN:]
        return joined(line(*first), fold(count_of(len(rest), "more metric"), *rest) if rest else "")

    def _callouts(self) -> Markup:
        return joined(
            *(callout(element("div", _WRAPPED, alarm), colour=ALARM) for alarm in self._alarms()),
            *(callout(element("div", _WRAPPED, with_code(caution))) for caution in self._cautions()),
        )

    def _notes(self) -> Markup:
        return joined(*(line(muted(with_code(note))) for note in self._run.notes[-_NOTES:]))

    def body_html(self) -> Sequence[object]:
        # Each is there even if it is empty, as the page updates them by position.
        hosts, output = self._hosts(), self._output()
        printed = element("div", _OUTPUT_STYLE, element("div", f"{MONO};{_WRAPPED}", output))
        return [
            self._progress(),
            self._latest(),
            self._callouts(),
            charts_of_run(self._run),
            self._gallery(),
            hosts.html(_HOST_ROWS) if hosts.rows else "",
            self._notes(),
            fold("Last output", printed, is_open=True) if output else "",
            what_it_was(self._run),
        ]


class _Brief(View):
    """For a run whose whole dashboard is on the page already."""

    def __init__(self, board: Dashboard) -> None:
        self._board = board

    def title(self) -> str:
        return self._board.title()

    def title_html(self) -> Markup:
        return self._board.title_html()

    def where(self) -> tuple[str, bool]:
        return self._board.where()

    def body_text(self) -> str:
        return self._board.body_text()

    def body_html(self) -> Sequence[object]:
        return [self._board._progress(), self._board._latest(), self._board._callouts(), self._board._notes()]
