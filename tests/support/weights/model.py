"""What a user expects, in plain Python. It uses nothing of tpunb's."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

IN_PLACE = ("NNX", "Ref")


class Value(NamedTuple):
    kind: str
    size: int
    number: float

    def plus(self, amount):
        return self._replace(number=self.number + amount)

    @property
    def code(self):
        return f"kinds.make{tuple(self)}"


@dataclass
class History:
    """A protected variable's newest whole value, and the one before the latest change."""

    newest: Value
    previous: Value | None = None
    change: object = None

    def note(self, value, change=None):
        """All values of one `change`, which is a run, count as one."""
        if value is not None and value != self.newest:
            if change is None or change is not self.change:
                self.previous = self.newest
            self.newest, self.change = value, change

    def undo(self, is_whole):
        """Returns the value that the variable gets, or None if there is none to go back to."""
        if is_whole and self.previous:
            self.note(self.previous)
        elif is_whole:
            return None
        return self.newest


@dataclass
class Run:
    form: str
    local: str  # the name of the variable that its loop trains
    target: str | None  # the cells' variable that this is, or that it will be assigned to
    start: Value
    rate: float
    has_retry: bool
    assignments: list = field(default_factory=list)  # each is a count of steps, with a Value or a rate
    steps: int = 0  # at the latest pause
    is_paused: bool = False
    history: History | None = None  # if its variable is protected
    is_temporary: bool = False  # it is protected only as a namesake

    def value_after(self, steps):
        value, rate, done = self.start, self.rate, 0
        for at, assigned in (one for one in self.assignments if one[0] <= steps):
            value, done = value.plus((at - done) * rate), at
            value, rate = (assigned, rate) if isinstance(assigned, Value) else (value, assigned)
        return value.plus((steps - done) * rate)

    @property
    def value(self):
        return self.value_after(self.steps)

    def may_have_had(self, value):
        """Whether that is its value at the latest pause, or at a later step."""
        later = range(self.steps, self.steps + (1 if self.is_paused else 20_000))
        return any(self.value_after(steps) == value for steps in later)

    @property
    def is_script(self):
        return self.form.startswith("script")


def free_name(name, scope, taken):
    """The name under which a function's or a script's variable goes to the cells."""
    other = f"{name}_in_{scope}"
    names = itertools.chain([name, other], (f"{other}_{number}" for number in itertools.count(2)))
    return next(one for one in names if one not in taken)
