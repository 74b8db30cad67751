"""A line that has been read, and the step that it belongs to."""

from __future__ import annotations

from typing import NamedTuple

from tpunb.training.printed.forms import Counter, Form

# How far the run was when a line was printed: its latest step, and a number that changes when the count begins anew.
Progress = tuple[int, int]


def as_float(number: str) -> float:
    return float(number.replace(",", ""))


def values_of(form: Form, numbers: list[str]) -> list[float]:
    """A vector, such as a loss from `pmap`, stands for its mean."""
    values = [float(numbers[place].replace(",", "")) for place in form.places]
    for which, end in form.vectors:
        items = [as_float(number) for number in numbers[form.places[which] : end]]
        values[which] = items[0] if len(set(items)) == 1 else sum(items) / len(items)
    return values


class Line(NamedTuple):
    form: Form
    numbers: list[str]
    values: list[float]
    progress: Progress | None
    epoch: float | None
    bar_count: int | None

    def count(self, counter: Counter) -> int:
        number = self.numbers[counter.place]
        return int(number) if number.isdigit() else int(as_float(number))

    def counts(self) -> list[int]:
        return [self.count(counter) for counter in self.form.counters]

    def total(self) -> int | None:
        first = self.form.counters[:1]
        return int(as_float(self.numbers[first[0].place + 1])) if first and first[0].has_total else None

    def is_after(self, other: Line) -> bool:
        now, then = ((line.counts(), line.progress, line.epoch, line.bar_count) for line in (self, other))
        return now != then

    def about(self) -> tuple[str, ...]:
        """What may tell it from the other lines of its step."""
        return *(f"{name} {self.numbers[place]}" for name, place in self.form.indices), *self.form.texts

    def says_the_same(self, other: Line) -> bool:
        now, then = ((line.counts(), line.epoch, line.form.names, repr(line.values)) for line in (self, other))
        return now == then  # by `repr`, a NaN equals another


class Steps:
    """Gives each line of one kind its step."""

    def __init__(self, is_held_out: bool) -> None:
        self.latest, self._is_held_out = -1, is_held_out
        self._counter: int | None = None  # which of a line's counters is its step
        self._first_count, self._stride = 0, 1
        self._offset = 0  # the steps of the epochs before this one

    def choose_counter(self, first: Line, line: Line) -> None:
        """A count that isn't called a step must be seen to be one. In `episode 5, steps 23` it is a length."""
        if self._counts_batches(first, line):
            return
        is_same_epoch = line.form.epoch is None or line.epoch == first.epoch
        for number, (counter, then, now) in enumerate(zip(line.form.counters, first.counts(), line.counts())):
            if counter.is_step or (then != now if counter.has_total else then < now and is_same_epoch):
                self._counter = number
                return

    def _counts_batches(self, before: Line, line: Line) -> bool:
        """An evaluation whose count rises while the run stands still counts its own batches."""
        is_still = line.progress is not None and line.progress == before.progress and line.epoch == before.epoch
        return self._is_held_out and is_still and line.counts() > before.counts()

    def _step_of_run(self, before: Line | None, line: Line) -> int:
        if line.progress is None:
            epoch = int(line.epoch) if line.epoch is not None and line.epoch.is_integer() else 0
            return max(self.latest + 1, line.bar_count or epoch)
        if before is None or before.progress is None:  # the earlier lines were only counted
            return line.progress[0]
        has_moved = line.progress != before.progress or line.epoch != before.epoch
        return max(self.latest + has_moved, line.progress[0])

    def advance(self, before: Line | None, line: Line) -> int:
        """The line's own step. Otherwise the run's; and if that has none, the next."""
        if self._is_held_out and before and self._counter is not None and self._counts_batches(before, line):
            self._counter, self.latest = None, -1
        if self._counter is None or self._counter >= len(line.form.counters):
            self.latest = self._step_of_run(before, line)
            return self.latest
        counter = line.form.counters[self._counter]
        count, last = line.count(counter), self.latest - self._offset
        if before is None:
            self._first_count = count
        elif count > last:
            self._stride = count - last
        elif line.epoch != before.epoch or (count < last and (count <= self._first_count or counter.has_total)):
            self._offset = self._offset_of_next_epoch(before, line, count)
        self.latest = self._offset + count
        return self.latest

    def _offset_of_next_epoch(self, before: Line, line: Line, count: int) -> int:
        if (total := before.total()) and self._offset + total + count > self.latest:
            return self._offset + total
        if line.progress and before.progress and line.progress[0] > before.progress[0]:
            return self.latest + line.progress[0] - before.progress[0] - count
        return self.latest + max(self._stride - count, 0)
