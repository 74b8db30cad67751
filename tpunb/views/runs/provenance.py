"""What a run was, and how it differs from another."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from tpunb.model.units import count_of, list_some
from tpunb.provenance import changes, flags, parting
from tpunb.provenance.changes import Change
from tpunb.provenance.record import Commit, Provenance
from tpunb.run_log.snapshot import Snapshot
from tpunb.views.runs.wording import losses_first, rank_noun
from tpunb.views.view import MONO, Markup, Table, callout, element, fold, joined, line, muted

_ROWS, _DIFF_LINES, _DIFFS, _MOST_DIFF_LINES, _LINE_LETTERS = 12, 14, 3, 400, 240
_MAIN_PACKAGES = ("python", "jax", "jaxlib", "libtpu", "flax", "optax", "keras", "torch", "torch-xla", "numpy", "tpunb")
_TINTS = {"+": "rgba(47,163,107,.22)", "-": "rgba(224,56,106,.2)"}


def provenance_of(run: Snapshot) -> Provenance:
    return Provenance.of(run.header, run.provenance)


def _fixed(text: str) -> Markup:
    return element("span", f"{MONO};white-space:pre-wrap;overflow-wrap:anywhere", text)


def _commit(commit: Commit) -> str:
    if commit.id is None:
        return "unknown"
    name = commit.id[:12] + (f" on {commit.branch}" if commit.branch else "")
    return f"{name}, with changes to {list_some(list(commit.uncommitted), 5)}" if commit.uncommitted else name


def what_it_was(run: Snapshot) -> Markup | str:
    """For a dashboard. It names the source without showing it, as it is sent with every frame."""
    was = provenance_of(run)
    if not was.is_known:
        return ""
    packages, variables = was.packages or {}, was.variables or {}
    versions = [f"{name} {packages[name]}" for name in _MAIN_PACKAGES if name in packages]
    rows = {
        "Command": _fixed(str(was.command)),
        "Variables": variables and _fixed(list_some([flags.spell(*pair) for pair in variables.items()], 30)),
        "Source": list_some([*(was.source or {}), *(was.digests or {})], 12),
        "Commit": was.git and _commit(was.git),
        "Packages": versions and f"{', '.join(versions)} and {len(packages) - len(versions):,} more",
        "Start-up flags": was.environment and _fixed("\n".join(map("=".join, was.environment.items()))),
    }
    table = Table((), [(muted(name), value) for name, value in rows.items() if value])
    whole = f"All of it is in tpunb.runs()[{run.header['name']!r}].provenance."
    return fold("What this run was", table.html(), line(muted(" ".join([*was.cuts, whole]))))


def _apart(one: float, other: float) -> tuple[str, str]:
    """With enough digits to show the difference."""
    pairs = ((f"{one:.{digits}g}", f"{other:.{digits}g}") for digits in range(6, 18))
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return first.replace("nan", "NaN"), second.replace("nan", "NaN")


def _diff_lines(lines: Sequence[str]) -> Markup:
    def draw(text: str) -> Markup:
        if place := re.match(r"@@ \S+ \+(\d+)", text):
            return element("div", "opacity:.65", f"line {place[1]}")
        tint = f"background-color:{_TINTS[text[0]]}" if text[:1] in _TINTS else ""
        return element("div", tint, text[:_LINE_LETTERS] + "…" * (len(text) > _LINE_LETTERS))

    return element("div", f"{MONO};font-size:12px;white-space:pre-wrap;max-width:900px", *map(draw, lines))


def _diff_html(change: Change) -> Markup:
    lines = change.diff.split("\n")
    rest, beyond = lines[_DIFF_LINES:_MOST_DIFF_LINES], len(lines) - _MOST_DIFF_LINES
    note = muted(f"{count_of(beyond, 'more line')} are in the .changes of run.compare(other).") if beyond > 0 else ""
    more = fold(count_of(len(lines) - _DIFF_LINES, "more line"), _diff_lines(rest), note) if rest else ""
    title = line(muted("code "), _fixed(change.name))
    return element("div", "margin:6px 0", title, _diff_lines(lines[:_DIFF_LINES]), more)


def _diff_text(change: Change) -> str:
    lines = change.diff.split("\n")
    more = [f"… {count_of(len(lines) - _DIFF_LINES, 'more line')}"] * (len(lines) > _DIFF_LINES)
    return "\n  ".join([f"code {change.name}", *(text[:_LINE_LETTERS] for text in lines[:_DIFF_LINES]), *more])


class Difference:
    """How the second run differs from the first."""

    def __init__(self, names: tuple[str, str], one: Snapshot, other: Snapshot) -> None:
        self._names, self._runs = names, (one, other)
        was = provenance_of(one), provenance_of(other)
        self.changes = changes.between(*was, names)
        self.agreement = parting.compare(one.metrics, other.metrics, one.printed ^ other.printed)
        self.first = next(iter(self.agreement.partings.values()), None)
        cuts = [(name, cut) for name, run in zip(names, was) for cut in run.cuts]
        self._cuts = list(
            dict.fromkeys(cut if all(cut in run.cuts for run in was) else f"{name}: {cut}" for name, cut in cuts)
        )

    def _verdict(self) -> tuple[str, str]:
        """A headline, and the sentences after it."""
        both, compared = " and ".join(self._names), self.agreement.compared
        if first := self.first:
            values = " and ".join(f"{value} in {name}" for value, name in zip(_apart(*first.values), self._names))
            where = "" if first.rank is None else f" on {rank_noun(self._runs[0].header)} {first.rank}"
            if first.last_equal is None:
                before = " That is the first step at which both have it."
            else:
                before = f" It was equal at step {first.last_equal:,}, the last before it that both have."
            values += ", as printed" * (first.metric in self._runs[0].printed)
            is_plain = first.step == (0 if first.last_equal is None else first.last_equal + 1)
            return (
                f"{both} part at step {first.step:,}.",
                f"{first.metric}{where} is {values}.{before * (not is_plain)}",
            )
        if not compared:
            return f"The metrics of {both} can't be compared.", "They have no metric to compare at a common step."
        steps = np.unique(np.concatenate(list(compared.values())))
        names = list_some(losses_first(compared)) + ", as printed," * (compared.keys() <= self._runs[0].printed)
        span = f"{count_of(len(steps), 'step')} that both have, from {steps[0]:,.0f} to {steps[-1]:,.0f}"
        so_far = " so far" * any(run.is_going for run in self._runs)
        return f"The metrics of {both} are equal{so_far}.", f"That holds for {names} at the {span}."

    def _notes(self) -> list[str]:
        notes = [change.name for change in self.changes if change.kind == "unknown"]
        if not self.changes:
            notes.append("Their flags, code, versions and slice are the same. Data and weights are not recorded.")
        if left_out := [f"{list_some(names)} ({reason})" for reason, names in self.agreement.left_out.items()]:
            notes.append(f"Not compared: {'; '.join(left_out)}.")
        return notes + self._cuts

    def _table(self, changed: Sequence[Change]) -> Table:
        rows = [
            (joined(muted(f"{change.kind} "), _fixed(change.name)), *map(_fixed, change.values())) for change in changed
        ]
        return Table(("What changed", *self._names), rows)

    def _sorted(self) -> tuple[list[Change], list[Change]]:
        """The changes that have two values, and those that have a diff."""
        known = [change for change in self.changes if change.kind != "unknown"]
        return [change for change in known if not change.diff], [change for change in known if change.diff]

    def text(self) -> str:
        values, diffs = self._sorted()
        table = [self._table(values).text(3 * _ROWS)] if values else []
        more = [f"Also changed: {list_some([change.name for change in diffs[_DIFFS:]], 8)}"] * (len(diffs) > _DIFFS)
        return "\n".join([" ".join(self._verdict()), *table, *map(_diff_text, diffs[:_DIFFS]), *more, *self._notes()])

    def html(self, colour: str, is_brief: bool) -> Markup:
        """`colour` is that of the second run's curves. With `is_brief`, the changes are folded."""
        (headline, rest), (values, diffs) = self._verdict(), self._sorted()
        parts = [self._table(values[:_ROWS]).html()] if values else []
        if more := values[_ROWS:]:
            kinds = list_some(list(dict.fromkeys(change.kind for change in more)))
            parts.append(fold(f"{count_of(len(more), 'more change')}: {kinds}", self._table(more).html()))
        parts += map(_diff_html, diffs[:_DIFFS])
        if more := diffs[_DIFFS:]:
            parts.append(fold(f"Also changed: {list_some([c.name for c in more], 5)}", *map(_diff_html, more[:20])))
        verdict = callout(element("b", "", headline), " ", rest, colour=colour)
        parts += (line(muted(note)) for note in self._notes())
        changed = list_some([change.name or change.kind for change in values + diffs], 4)
        body = fold(f"What changed: {changed}", *parts) if is_brief and changed else joined(*parts)
        return element("div", "margin-bottom:10px", verdict, body)
