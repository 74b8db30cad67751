"""Which variables are protected, and which copies the hosts have, from the listings of all their vaults."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tpunb.protocol.topics import Topic
from tpunb.transport.vault import Listing, Version

VARIABLES = ""  # the series of protected variables
SET_ASIDE = "set aside"  # that of ended scripts' variables. Each other series is named by a directory of checkpoints


class Scope(NamedTuple):
    """A function as one line calls it during one run, or a script's globals."""

    run_id: str  # it is empty at a breakpoint in an ordinary cell
    file: str
    function: str  # its qualified name, or "<module>"
    caller_line: int = 0

    def is_same(self, other: Scope) -> bool:
        """A cell's file has another name in a retry."""
        return self[2:] == other[2:] and (self.function != "<module>" or self.file == other.file)

    @property
    def title(self) -> str:
        return self.file if self.function == "<module>" else f"{self.function.rpartition('.')[2]}()"

    @property
    def word(self) -> str:
        """What stands for it in a variable's name."""
        return re.sub(r"\W+", "_", self.title.removesuffix(".py")).strip("_")


class Protected(NamedTuple):
    name: str
    scope: Scope | None = None  # unless it is a variable of the cells
    is_temporary: bool = False  # it is a run's own, and is copied only because it is like a protected one

    @property
    def title(self) -> str:
        return f"`{self.name}`" + (f" of {self.scope.title}" if self.scope else "")


PROTECTED = Topic[dict[str, Protected]]("protected")  # the whole table by key, whenever it has changed


class Report(NamedTuple):
    """What the user is told after an operation on protected variables."""

    note: str = ""
    warning: str = ""
    doubt: str | None = None  # whose weights a run leaves without copies, whenever that changes


@dataclass(frozen=True)
class Copy:
    """A whole copy of a variable or of a checkpoint's state."""

    name: str  # of the variable, or the directory
    is_checkpoint: bool
    seconds_old: float
    step: int | None
    nbytes: int  # on the host that has most of it
    has_nan: bool
    source: str = ""  # such as "cell 3"
    scope: Scope | None = None

    @classmethod
    def of(cls, variable: Protected, version: Version, now: float | None = None) -> Copy:
        age = (now or time.monotonic()) - version.taken
        return cls(
            variable.name, False, age, version.step, version.nbytes, version.has_nan, version.source, variable.scope
        )

    @property
    def variable(self) -> Protected:
        return Protected(self.name, self.scope)


@dataclass(frozen=True)
class Catalog:
    protected: tuple[Protected, ...]
    copies: list[Copy] = field(default_factory=list)  # of each variable or directory, the newest comes first
    nbytes: int = 0  # that all of them take on the fullest host. They share what is equal

    def newest(self, variable: Protected) -> Copy | None:
        return next((copy for copy in self.copies if copy.variable[:2] == variable[:2]), None)


def join(table: Mapping[str, Protected], by_rank: Sequence[tuple[int, dict[str, Listing]]]) -> Catalog:
    """`by_rank` has a number for each rank's machine, and the rank's listings."""
    copies, totals = [], Counter[int]()
    for machine, listings in by_rank:
        totals[machine] += sum(listing.nbytes for listing in listings.values())
    for series, listing in by_rank[0][1].items() if by_rank else ():
        parts = [(machine, one) for machine, own in by_rank if series in own for one in own[series].versions]
        for version in listing.versions:
            same = [(machine, one) for machine, one in parts if one.id == version.id]
            if len(same) == len(by_rank) and series != SET_ASIDE and (series or version.id.name in table):
                sizes = Counter[int]()
                for machine, one in same:
                    sizes[machine] += one.nbytes
                variable = Protected(series) if series else table[version.id.name]
                copy = replace(Copy.of(variable, version, listing.now), is_checkpoint=series != VARIABLES)
                copies.append(replace(copy, nbytes=max(sizes.values()), has_nan=any(one.has_nan for _, one in same)))
    return Catalog(tuple(table.values()), copies, max(totals.values(), default=0))
