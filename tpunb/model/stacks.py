"""Where a thread is in its code, as records that can be sent between processes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tpunb.model.units import count_of, format_duration

# The user's frames, outermost first, as (file name, line number).
Site = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Place:
    """One frame of a stack: a line of code, and the function that it is in."""

    file: str
    line: int
    function: str
    source: str
    is_user: bool = True

    @property
    def file_and_line(self) -> str:
        """Without the file's directory, as in `train.py, line 12`."""
        return f"{self.file.strip('<>').rpartition('/')[2]}, line {self.line}"

    @property
    def in_short(self) -> Place:
        """The same without the file's directory, which may differ between hosts."""
        return replace(self, file=self.file.rpartition("/")[2])

    def __str__(self) -> str:
        where = f"{self.file.strip('<>')}, line {self.line}"
        if self.function not in ("", "<module>"):
            where += f", in {self.function}"
        return f"{where}: {self.source}" if self.source else where


@dataclass(frozen=True)
class Backlog:
    """What a worker's devices have yet to do. Only a run knows how much that is."""

    steps: int | None = None
    seconds: float | None = None

    def __str__(self) -> str:
        if self.steps is None:
            return "the running program"
        estimate = f" (about {format_duration(math.ceil(self.seconds))})" if self.seconds else ""
        return count_of(self.steps, "queued step") + estimate


@dataclass(frozen=True)
class Stack:
    """Where a worker's threads are, outermost frame first."""

    main: tuple[Place, ...] = ()
    threads: tuple[tuple[str, tuple[Place, ...]], ...] = ()
    state: str = ""  # why the worker could not answer for itself
    statement: int = 0  # how many of the cell's top-level statements have begun
    backlog: Backlog | None = None

    def summary(self) -> str:
        ours = [place for place in self.main if place.is_user]
        where = str(ours[-1]) if ours else "outside your code" if self.main else ""
        if ours and not self.main[-1].is_user:
            where += f"  (inside {self.main[-1].function})"
        return "; ".join(filter(None, (where, self.state))) or "idle"


@dataclass(frozen=True)
class DeadThread:
    """A thread of a worker that ended with an exception."""

    name: str
    error: str
