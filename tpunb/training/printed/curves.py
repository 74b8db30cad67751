"""Turns lines into points on curves. A kind of line counts once it has come again, later in the run, with news."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from tpunb.run_log.names import PHASES, TRAINING, words_of
from tpunb.training.printed.forms import KEPT, NUMBER, Form, form_of, is_outcome
from tpunb.training.printed.lines import Line, Progress, Steps, as_float, values_of

MOST_CURVES = 100
LONGEST_LINE = 8000  # in bytes
_MOST_REMEMBERED, _MOST_WAITING, _MOST_NUMBERS = 4096, 200, 300
# Working out a form takes far longer than reading a line. So in a flood of text, only some new forms are.
_FORMS_AT_ONCE, _LINES_PER_FORM = 2000, 50
_ESCAPES = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]|\x08+")
_TQDM = re.compile(
    r"(?:(?<!\d)\d{1,3}+%\|[^|]{0,999}+\| *+(\d++)?[\w./?]*+|(?<![\w.])(\d++)[A-Za-z]*+)"  # the bar and its count
    r" \[\d++:[\d:]++[^,\]]{0,40}+,[^,\]]*+"  # the times and the rate
)
# As in `loss (of 1 batch) at step 5: 0.3` and `loss [11-20]: 0.3`.
_ASIDE = re.compile(r"\([^()]*+\)(?= at )|(?<=loss) \[\d++-\d++\](?=:)")
_NOT_TRAINING, _OF_EPISODES = PHASES - TRAINING, frozenset({"reward", "return"})
_PHASE, _LONGEST_HEADING = re.compile("(?i)train|val|test"), 80
_ZEROS, _EMPTY = bytes.maketrans(b"123456789", b"0" * 9), form_of([""], [])
_KERAS = re.compile(r"━++|\[[=>.]{10,}+\]|(?<=\d)/Unknown")


class _Heading(NamedTuple):
    words: tuple[str, ...]
    progress: Progress | None
    names: set[str]  # that have come under it


@dataclass(eq=False)
class _Kind:
    """Lines that belong on the same curves."""

    label: tuple[str, ...]
    names: frozenset[str]  # in the first of them
    steps: Steps
    waiting: list[Line] | None = field(default_factory=list)  # None once it counts
    curves: dict[tuple[str, bool], str] = field(default_factory=dict)  # by name, and whether it is a step's second
    latest: Line | None = None
    lines: int = 0  # how many have had news in the latest step
    lines_before: int = 0  # and in the step before it


def is_bar(line: str) -> bool:
    """Whether this is a whole drawing of a bar. Nothing marks the end of one until the next is drawn."""
    return "━" in line or (line.rstrip().endswith("]") and _TQDM.search(line[:LONGEST_LINE]) is not None)


class Curves:
    """`record` gets a step, and the values of that step by the names of their curves."""

    def __init__(self, record: Callable[[int, dict[str, float]], None]) -> None:
        self._record = record
        self._forms: dict[Hashable, Form] = {}
        self._of_no_interest: set[bytes] = set()  # lines with zeros for their digits, which is quick to look up
        self._credit = _FORMS_AT_ONCE * _LINES_PER_FORM
        self._kinds: dict[Hashable, list[_Kind]] = {}  # by label
        self._kind_of: dict[Hashable, _Kind] = {}  # by label and names
        self._indexed: set[Hashable] = set()  # the labels of lines that come for each layer, say, in each step
        self._names: dict[str, tuple[str, ...]] = {}  # of the curves, each with its label
        self._epoch: float | None = None  # of the latest line that had one
        self._heading: _Heading | None = None
        self._is_epoch_new = False  # one has been announced since Keras last drew its bar
        self._bar: Line | None = None
        self._bar_label: tuple[str, ...] = ()
        self._bars_begun: dict[str, Progress | None] = {}  # how far the run was when tqdm began a bar, by its total
        self._training_total: str | None = None  # of the latest bar in which the run went on

    def read(self, data: bytes, progress: Progress | None) -> None:
        if len(data) > LONGEST_LINE or (shape := data.translate(_ZEROS)) in self._of_no_interest:
            return
        text = data.decode(errors="replace")
        if "\x1b" in text or "\x08" in text:
            text = _ESCAPES.sub("", text)
        text = text.strip()
        bar_count, total, is_keras = None, "", False
        if bar := "[" in text and _TQDM.search(text):
            postfix, bar_count = text[bar.end() :], int((bar[1] or bar[2] or "0")[:18])
            total = bar[0].rpartition("[")[0].rpartition("|")[2].partition("/")[2]
            # A bar is cut to its width, perhaps in the middle of a number.
            text = f"{text[: bar.start()]} | {postfix if ']' in postfix else postfix.rpartition(',')[0]}"
        elif "s/step" in text:
            text, is_keras = _KERAS.sub(" ", text), True
        if ") at " in text or "]:" in text:
            text = _ASIDE.sub("", text)
        parts = NUMBER.split(text)
        numbers = parts[1::2]
        form = self._form(parts[::2], numbers) if 0 < len(numbers) <= _MOST_NUMBERS else _EMPTY
        if form is None:
            return
        if bar and not form.names and "?" in bar[0]:  # it has no rate yet
            self._bars_begun = dict(list(self._bars_begun.items())[-8:]) | {total: progress}
            shape = b""  # so the next such drawing is not skipped
        if not (form.names or self._read_heading(text, progress) or form.epoch is not None):
            if len(self._of_no_interest) >= _MOST_REMEMBERED:
                self._of_no_interest.clear()
            self._of_no_interest.add(shape if len(shape) < 500 else b"")
            return
        try:
            if form.epoch is not None:
                self._epoch, self._is_epoch_new = as_float(numbers[form.epoch]), True
            if not form.names:
                return
            line = Line(form, numbers, values_of(form, numbers), progress, self._epoch, bar_count)
            label = self._label_of_bar(line) if is_keras else self._under_heading(line) + form.label
            if bar and progress and self._is_evaluation(label, total, progress):
                label += ("eval",)
            self._take(self._kind(label, line), line, is_redrawn=is_keras or bar_count is not None)
        except (ValueError, OverflowError):  # a date or a NaN stands where the form's first line had a count
            return

    def _read_heading(self, text: str, progress: Progress | None) -> bool:
        if len(text) > _LONGEST_HEADING or not _PHASE.search(text):
            return False
        words = [word for word in words_of(text) if not word.isdigit() and word != "epoch"]
        if (phases := tuple(word for word in words if word in PHASES)) and (text[-1] == ":" or len(words) == 1):
            self._heading = _Heading(phases, progress, set())
        return True

    def _under_heading(self, line: Line) -> tuple[str, ...]:
        """A line such as `Validation:` stands over the next ones, until the run goes on or a name comes again."""
        if not (heading := self._heading):
            return ()
        if line.form.counters or line.progress != heading.progress or heading.names.intersection(line.form.names):
            self._heading = None
            return ()
        heading.names.update(line.form.names)
        return tuple(word for word in heading.words if word not in TRAINING)

    def _form(self, texts: list[str], numbers: list[str]) -> Form | None:
        key = (*texts, *map(str.isdigit, numbers))
        self._credit = min(self._credit + 1, _FORMS_AT_ONCE * _LINES_PER_FORM)
        if (form := self._forms.get(key)) is None:
            if self._credit < _LINES_PER_FORM and "loss" not in "".join(texts).lower():
                return None
            self._credit = max(0, self._credit - _LINES_PER_FORM)
            if len(self._forms) >= _MOST_REMEMBERED:
                self._forms.clear()
            form = self._forms[key] = form_of(texts, numbers)
        return form

    def _label_of_bar(self, line: Line) -> tuple[str, ...]:
        """Keras draws the same bar for `fit` and `evaluate`, but announces only the epochs of `fit`."""
        if self._is_epoch_new:
            self._bar_label = ()
        elif self._epoch is not None and self._bar and _is_next_bar(self._bar, line):
            self._bar_label = ("eval",)
        self._is_epoch_new, self._bar = False, line
        return self._bar_label

    def _is_evaluation(self, label: tuple[str, ...], total: str, progress: Progress) -> bool:
        """Whether this bar of tqdm looks like an earlier one, but has had no step since it began."""
        if self._bars_begun.get(total) != progress:
            self._training_total = total
            return False
        alike = self._kinds.get(label, ())
        # Where gradients are accumulated, an epoch's first batches come before its first step.
        is_accumulating = total == self._training_total and any(kind.lines_before > 1 for kind in alike)
        return bool(alike) and PHASES.isdisjoint(label) and not is_accumulating

    def _kind(self, label: tuple[str, ...], line: Line) -> _Kind:
        form = line.form
        if (label, form.names) in self._indexed:
            label += line.about()
        key = label, form.names
        if (kind := self._kind_of.get(key)) is None:
            names = frozenset(form.names)
            self._make_room()
            alike = self._kinds.setdefault(label, [])
            kind = next((kind for kind in alike if kind.names <= names or names <= kind.names), None)
            if kind is None or _clashes(kind, line):
                is_held_out = all(_is_held_out(label, name) for name in names)
                alike.append(kind := _Kind(label, names, Steps(is_held_out)))
            self._kind_of[key] = kind
        elif (
            kind.waiting
            and (form.indices or form.texts)
            and _is_sibling(kind.waiting[-1], line)
            and label == form.label
        ):
            earlier, kind.waiting = kind.waiting, []
            self._indexed.add(key)
            for sibling in earlier:
                self._take(self._kind(label, sibling), sibling, is_redrawn=False)
            return self._kind(label, line)
        return kind

    def _make_room(self) -> None:
        if len(self._kind_of) >= _MOST_REMEMBERED:
            counted = [(key, kind) for key, kind in self._kind_of.items() if kind.curves]
            self._kind_of, self._kinds = dict(counted[: _MOST_REMEMBERED // 2]), {}
            for kind in dict.fromkeys(self._kind_of.values()):
                self._kinds.setdefault(kind.label, []).append(kind)

    def _take(self, kind: _Kind, line: Line, is_redrawn: bool) -> None:
        before = kind.waiting[-1] if kind.waiting else kind.latest
        if is_redrawn and before and (line.says_the_same(before) or _is_late(before, line)):
            return
        if kind.waiting is None:
            return self._draw(kind, line, is_redrawn)
        kind.waiting.append(line)
        if not _counts(kind, first := kind.waiting[0], line):
            del kind.waiting[1:-_MOST_WAITING]
            return
        waiting, kind.waiting = kind.waiting, None
        kind.steps.choose_counter(first, line)
        kind.lines = sum(not one.is_after(first) for one in waiting)  # the first step stands for the one before it
        for earlier in waiting:
            if line.progress and (not earlier.progress or earlier.progress[1] != line.progress[1]):
                earlier = earlier._replace(progress=(0, line.progress[1]))  # before the step was recognised
            self._draw(kind, earlier, is_redrawn)

    def _draw(self, kind: _Kind, line: Line, is_redrawn: bool) -> None:
        before, last_step = kind.latest, kind.steps.latest
        kind.latest, step = line, kind.steps.advance(before, line)
        values = dict(zip(line.form.names, line.values))
        is_second = False
        if before and step == last_step:
            drawn = dict(zip(before.form.names, before.values))
            values = {name: value for name, value in values.items() if repr(drawn.get(name)) != repr(value)}
            is_again = not drawn.keys().isdisjoint(values)
            kind.lines += is_again
            # A second value is of something else, such as other data. But many in each step are of its batches.
            is_second = is_again and kind.lines_before <= 2 and not (is_redrawn or line.is_after(before))
            is_second = is_second and all(_OF_EPISODES.isdisjoint(words_of(name)) for name in values)
        elif before and not (line.progress or line.form.counters):  # the run's first step may not be over yet
            kind.lines += 1
        else:
            kind.lines_before, kind.lines = kind.lines, 1
        named = {}
        for name, value in values.items():
            curve = kind.curves.get((name, is_second))
            if not math.isfinite(value) and _is_placeholder(kind, line, name, value, has_begun=bool(curve)):
                continue
            if curve is None and len(self._names) < _room_for(name):
                curve = kind.curves[name, is_second] = self._name(kind, line, name, is_second)
            if curve:
                named[curve] = value
        if named:
            self._record(step, named)

    def _name(self, kind: _Kind, line: Line, name: str, is_second: bool) -> str:
        """The name of a new curve."""
        phases = [word for word in kind.label if word in PHASES][-1:]
        if not PHASES.isdisjoint(words_of(name)):
            phases = []
        indices = [word for word in kind.label if " " in word]
        needed = [*(phase for phase in phases if phase not in TRAINING), *indices]
        in_names = [word for other in line.form.names for word in words_of(other) if word in PHASES]
        own_words = [word for word in kind.label if word not in self._names.get(name, ())]
        choices = itertools.chain(
            ["/".join([*needed, name])],
            ("/".join([word, *indices, name]) for word in [*phases, *in_names[:1], *own_words[:1]] if not is_second),
            ("/".join([*needed, f"{name} ({number})"]) for number in itertools.count(2)),
        )
        chosen = next(choice for choice in choices if choice not in self._names)
        self._names[chosen] = kind.label
        return chosen


def _is_next_bar(before: Line, line: Line) -> bool:
    """Keras draws from several threads, so a count may go back a little within one bar."""
    total = before.total()
    return bool(total and before.counts()[0] == total and (line.total() != total or 2 * line.counts()[0] <= total))


def _is_late(before: Line, line: Line) -> bool:
    is_same_bar = line.bar_count is None and line.total() and line.epoch == before.epoch
    return bool(is_same_bar) and line.counts() < before.counts() and not _is_next_bar(before, line)


def _room_for(name: str) -> int:
    """The last places are kept for losses and the like."""
    return MOST_CURVES if is_outcome(name) else MOST_CURVES - 20


def _is_held_out(label: tuple[str, ...], name: str) -> bool:
    return not _NOT_TRAINING.isdisjoint([*label, *words_of(name)])


def _is_placeholder(kind: _Kind, line: Line, name: str, value: float, has_begun: bool) -> bool:
    """Whether a value that is not finite only stands for one to come. Only a training loss is there from the start."""
    words, form = [word for word in words_of(name) if word not in TRAINING], line.form
    is_kept = "best" in kind.label or not KEPT.isdisjoint(words)
    if has_begun:
        return is_kept and math.isinf(value)
    is_in_a_sentence = form.places[form.names.index(name)] in form.bare and bool(form.label or words[1:])
    is_prose = is_in_a_sentence and not form.counters and form.epoch is None
    return is_kept or is_prose or _is_held_out(kind.label, name) or not "".join(words).endswith("loss")


def _counts(kind: _Kind, first: Line, line: Line) -> bool:
    """Whether the waiting lines, of which these are the first and the last, show that their kind is one of metrics."""
    outcomes = {name: value for name, value in zip(line.form.names, line.values) if is_outcome(name)}
    earlier = dict(zip(first.form.names, first.values))
    has_failed = any(
        not (math.isfinite(value) or _is_placeholder(kind, line, name, value, math.isfinite(earlier.get(name, value))))
        for name, value in outcomes.items()
    )
    if has_failed and (line.progress or line.form.counters or line is not first):
        return True
    has_news = any(repr(earlier.get(name, value)) != repr(value) for name, value in zip(line.form.names, line.values))
    if line.is_after(first):
        return has_news or bool(outcomes)
    is_enough = line.bar_count is not None or len(kind.waiting or ()) > 2  # two may both be of the first step
    return has_news and is_enough and bool(outcomes) and not any(counter.is_step for counter in line.form.counters)


def _is_sibling(before: Line, line: Line) -> bool:
    """Whether two lines of one step are about different things."""
    is_placed = line.form.counters or line.form.epoch is not None or line.progress or not is_outcome(line.form.names[0])
    return bool(is_placed) and not line.is_after(before) and before.about() != line.about()


def _clashes(kind: _Kind, line: Line) -> bool:
    """Whether the line gives another value for a step that has one already."""
    before = kind.waiting[-1] if kind.waiting else kind.latest
    if before is None or not any(one.is_step for one in line.form.counters) or line.counts() != before.counts():
        return False
    earlier = dict(zip(before.form.names, before.values))
    return any(earlier.get(name, value) != value for name, value in zip(line.form.names, line.values))
