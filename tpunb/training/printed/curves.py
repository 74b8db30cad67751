"""Turns lines into points on curves. A kind of line counts once it has come again, later in the run, with news."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from tpunb.run_log.names import PHASES, TRAINING, words_of
from tpunb.training.printed.forms import NUMBER, Counter, Form, form_of, is_outcome

MOST_CURVES = 100
LONGEST_LINE = 8000
_MOST_REMEMBERED, _MOST_WAITING, _MOST_NUMBERS = 4096, 200, 300
# Working out a form takes far longer than reading a line. So in a flood of text, only some new forms are.
_FORMS_AT_ONCE, _LINES_PER_FORM = 2000, 50
_ESCAPES = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]|\x08+")
_TQDM = re.compile(
    r"(?:(?<!\d)\d{1,3}+%\|[^|]{0,999}+\| *+(\d++)?[\w./?]*+|(?<![\w.])(\d++)[A-Za-z]*+)"  # the bar and its count
    r" \[\d++:[\d:]++[^,\]]{0,40}+,[^,\]]*+"  # the times and the rate
)
_ASIDE = re.compile(r"\([^()]*+\)(?= at )")  # as in `loss (of 1 batch) at step 5: 0.3`
_PHASE, _LONGEST_HEADING = re.compile("(?i)train|val|test"), 80
_KERAS = re.compile(r"━++|\[[=>.]{10,}+\]|(?<=\d)/Unknown")


class Progress(NamedTuple):
    """How far the run was when a line was printed."""

    step: int  # the latest that it had launched
    program: int  # it changes when another program turns out to be the step, and the count begins again


class _Heading(NamedTuple):
    words: tuple[str, ...]
    progress: Progress | None
    names: set[str]  # that have come under it


class _Line(NamedTuple):
    form: Form
    numbers: list[str]
    values: list[float]
    progress: Progress | None
    epoch: float | None
    bar_count: int | None

    def count(self, counter: Counter) -> int:
        return int(_float(self.numbers[counter.place]))

    def counts(self) -> list[int]:
        return [self.count(counter) for counter in self.form.counters]

    def is_after(self, other: _Line) -> bool:
        now, then = ((line.counts(), line.progress, line.epoch, line.bar_count) for line in (self, other))
        return now != then

    def says_the_same(self, other: _Line) -> bool:
        now, then = ((line.counts(), line.epoch, line.form.names, repr(line.values)) for line in (self, other))
        return now == then  # by `repr`, a NaN equals another


@dataclass(eq=False)
class _Kind:
    """Lines that belong on the same curves."""

    label: tuple[str, ...]
    names: frozenset[str]  # in the first of them
    waiting: list[_Line] | None = field(default_factory=list)  # None once it counts
    curves: dict[tuple[str, int], str] = field(default_factory=dict)
    counter: int | None = None  # which of a line's counters is its step
    latest: _Line | None = None
    step: int = -1
    first_count: int = 0
    offset: int = 0  # the steps of the epochs before this one
    stride: int = 1
    repeats: int = 0  # how many lines before the latest had its step too


def is_bar(line: str) -> bool:
    """Whether this is a whole drawing of a bar. Nothing marks the end of one until the next is drawn."""
    return "━" in line or (line.rstrip().endswith("]") and _TQDM.search(line[:LONGEST_LINE]) is not None)


def _float(number: str) -> float:
    return float(number.replace(",", ""))


class Curves:
    """`record` gets a step, and the values of that step by the names of their curves."""

    def __init__(self, record: Callable[[int, dict[str, float]], None]) -> None:
        self._record = record
        self._forms: dict[Hashable, Form] = {}
        self._credit = _FORMS_AT_ONCE * _LINES_PER_FORM
        self._kinds: dict[Hashable, list[_Kind]] = {}  # by label
        self._kind_of: dict[Hashable, _Kind] = {}  # by label and names
        self._indexed: set[Hashable] = set()  # the labels of lines that come for each layer, say, in each step
        self._names: dict[str, tuple[str, ...]] = {}  # of the curves, each with its label
        self._epoch: float | None = None  # of the latest line that had one
        self._heading: _Heading | None = None
        self._is_epoch_new = False  # one has been announced since Keras last drew its bar
        self._bar: tuple[float, list[str]] = 0, []  # that bar's count, and its total if it has one
        self._bar_label: tuple[str, ...] = ()

    def read(self, text: str, progress: Progress | None) -> None:
        if len(text) > LONGEST_LINE:
            return
        if "\x1b" in text or "\x08" in text:
            text = _ESCAPES.sub("", text)
        text = text.strip()
        if len(text) < _LONGEST_HEADING and _PHASE.search(text):
            self._read_heading(text, progress)
        bar_count, is_keras = None, False
        if "[" in text and (bar := _TQDM.search(text)):
            text, bar_count = f"{text[: bar.start()]} | {text[bar.end() :]}", int((bar[1] or bar[2] or "0")[:18])
        elif "s/step" in text:
            text, is_keras = _KERAS.sub(" ", text), True
        if ") at " in text:
            text = _ASIDE.sub("", text)
        parts = NUMBER.split(text)
        numbers = parts[1::2]
        if not numbers or len(numbers) > _MOST_NUMBERS or not (form := self._form(parts[::2], numbers)):
            return
        try:
            if form.epoch is not None:
                self._epoch, self._is_epoch_new = _float(numbers[form.epoch]), True
            if not form.names:
                return
            values = [float(numbers[place].replace(",", "")) for place in form.places]
            line = _Line(form, numbers, values, progress, self._epoch, bar_count)
            label = self._label_of_bar(line) if is_keras else self._under_heading(line) + form.label
            self._take(self._kind(label, line), line, is_redrawn=is_keras or bar_count is not None)
        except (ValueError, OverflowError):  # a date or a NaN stands where the form's first line had a count
            return

    def _read_heading(self, text: str, progress: Progress | None) -> None:
        words = [word for word in words_of(text) if not word.isdigit() and word != "epoch"]
        if (phases := tuple(word for word in words if word in PHASES)) and (text[-1] == ":" or len(words) == 1):
            self._heading = _Heading(phases, progress, set())

    def _under_heading(self, line: _Line) -> tuple[str, ...]:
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

    def _label_of_bar(self, line: _Line) -> tuple[str, ...]:
        """Keras draws the same bar for `fit` and `evaluate`, but announces only the epochs of `fit`."""
        count, *total = line.numbers[: 1 + any(counter.has_total for counter in line.form.counters)]
        if self._is_epoch_new:
            self._bar_label = ()
        elif self._epoch is not None and (_float(count) < self._bar[0] or total != self._bar[1]) and self._bar[1]:
            self._bar_label = ("eval",)
        self._is_epoch_new, self._bar = False, (_float(count), total)
        return self._bar_label

    def _kind(self, label: tuple[str, ...], line: _Line) -> _Kind:
        form = line.form
        if (label, form.names) in self._indexed:
            label += tuple(f"{name} {line.numbers[place]}" for name, place in form.indices)
        key = label, form.names
        if (kind := self._kind_of.get(key)) is None:
            names = frozenset(form.names)
            self._make_room()
            alike = self._kinds.setdefault(label, [])
            kind = next((kind for kind in alike if kind.names <= names or names <= kind.names), None)
            if kind is None or _clashes(kind, line):
                alike.append(kind := _Kind(label, names))
            self._kind_of[key] = kind
        elif kind.waiting and form.indices and _is_sibling(kind.waiting[-1], line) and label == form.label:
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

    def _take(self, kind: _Kind, line: _Line, is_redrawn: bool) -> None:
        before = kind.waiting[-1] if kind.waiting else kind.latest
        if is_redrawn and before and line.says_the_same(before):
            return
        if kind.waiting is None:
            return self._draw(kind, line, is_redrawn)
        kind.waiting.append(line)
        if not _counts(first := kind.waiting[0], line):
            del kind.waiting[1:-_MOST_WAITING]
            return
        waiting, kind.waiting = kind.waiting, None
        kind.counter = _choose_counter(first, line)
        for earlier in waiting:
            if line.progress and (not earlier.progress or earlier.progress.program != line.progress.program):
                earlier = earlier._replace(progress=line.progress._replace(step=0))  # before the step was recognised
            self._draw(kind, earlier, is_redrawn)

    def _draw(self, kind: _Kind, line: _Line, is_redrawn: bool) -> None:
        before, step = kind.latest, _step(kind, line)
        values = dict(zip(line.form.names, line.values))
        if before and step == kind.step:
            drawn = dict(zip(before.form.names, before.values))
            values = {name: value for name, value in values.items() if repr(drawn.get(name)) != repr(value)}
            # A step has one point on a curve. A second value is of something else, such as other data.
            kind.repeats += not (is_redrawn or drawn.keys().isdisjoint(values))
        else:
            kind.repeats = 0
        kind.latest, kind.step = line, step
        named = {}
        for name, value in values.items():
            curve = kind.curves.get((name, kind.repeats))
            if curve is None and len(self._names) < _room_for(name) and _may_begin(line.form, name, value):
                curve = kind.curves[name, kind.repeats] = self._name(kind, line, name)
            if curve:
                named[curve] = value
        if named:
            self._record(step, named)

    def _name(self, kind: _Kind, line: _Line, name: str) -> str:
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
            ("/".join([word, *indices, name]) for word in [*phases, *in_names[:1], *own_words[:1]] if not kind.repeats),
            ("/".join([*needed, f"{name} ({number})"]) for number in itertools.count(2)),
        )
        chosen = next(choice for choice in choices if choice not in self._names)
        self._names[chosen] = kind.label
        return chosen


def _room_for(name: str) -> int:
    """The last places are kept for losses and the like."""
    return MOST_CURVES if is_outcome(name) else MOST_CURVES - 20


def _may_begin(form: Form, name: str, value: float) -> bool:
    """Whether a curve can begin with this value. `no NaN found` and `best loss: inf` are no bad news."""
    if math.isfinite(value):
        return True
    is_stated = math.isnan(value) and form.places[form.names.index(name)] not in form.bare
    return (is_stated or is_outcome(name)) and {"best", "min", "max"}.isdisjoint(words_of(name))


def _counts(first: _Line, line: _Line) -> bool:
    """Whether these two lines show that their kind is one of metrics."""
    outcomes = [value for name, value in zip(line.form.names, line.values) if is_outcome(name)]
    if any(map(math.isnan, outcomes)) and (line.progress or line.form.counters or line is not first):
        return True
    earlier = dict(zip(first.form.names, first.values))
    has_news = any(repr(earlier.get(name, value)) != repr(value) for name, value in zip(line.form.names, line.values))
    if line.is_after(first):
        return has_news or bool(outcomes)
    return has_news and bool(outcomes) and not any(counter.is_step for counter in line.form.counters)


def _is_sibling(before: _Line, line: _Line) -> bool:
    """Whether two lines of one step are about different things."""
    indices = [[one.numbers[place] for _, place in one.form.indices] for one in (before, line)]
    is_placed = line.form.counters or line.form.epoch is not None or line.progress or not is_outcome(line.form.names[0])
    return bool(is_placed) and not line.is_after(before) and indices[0] != indices[1]


def _clashes(kind: _Kind, line: _Line) -> bool:
    """Whether the line gives another value for a step that has one already."""
    before = kind.waiting[-1] if kind.waiting else kind.latest
    if before is None or not any(one.is_step for one in line.form.counters) or line.counts() != before.counts():
        return False
    earlier = dict(zip(before.form.names, before.values))
    return any(earlier.get(name, value) != value for name, value in zip(line.form.names, line.values))


def _choose_counter(first: _Line, line: _Line) -> int | None:
    for number, (counter, then, now) in enumerate(zip(line.form.counters, first.counts(), line.counts())):
        if counter.is_step or then != now:
            return number
    return None


def _step(kind: _Kind, line: _Line) -> int:
    """The line's own step. Otherwise the run's; and where that hasn't moved, the next."""
    if kind.counter is None or kind.counter >= len(line.form.counters):
        epoch = int(line.epoch) if line.epoch is not None and line.epoch.is_integer() else 0
        return max(kind.step + 1, line.progress.step if line.progress else line.bar_count or epoch)
    count, before = line.count(counter := line.form.counters[kind.counter]), kind.latest
    if before is None or kind.counter >= len(before.form.counters):
        kind.first_count = count
        return kind.offset + count
    last = kind.step - kind.offset
    if count > last:
        kind.stride = count - last
    elif line.epoch != before.epoch or (count < last and (count <= kind.first_count or counter.has_total)):
        # The count has begun again, and the curve goes on.
        earlier = before.form.counters[kind.counter]
        if earlier.has_total and (total := int(_float(before.numbers[earlier.place + 1]))) + count > last:
            kind.offset += total
        elif line.progress and before.progress and line.progress.step > before.progress.step:
            kind.offset = kind.step + line.progress.step - before.progress.step - count
        else:
            kind.offset = max(kind.step + kind.stride - count, kind.step) if count else kind.step + kind.stride
    return kind.offset + count
