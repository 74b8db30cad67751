"""Which copies the hosts have, from the listings of all their vaults."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tpunb.transport.vault import Listing

VARIABLES = ""  # the series of protected variables. Each other series is named by a directory of checkpoints


@dataclass(frozen=True)
class Copy:
    """A whole copy of a variable or of a checkpoint's state."""

    name: str  # of the variable, or the directory
    is_checkpoint: bool
    seconds_old: float
    step: int | None
    nbytes: int  # on the host that has most of it
    has_nan: bool


@dataclass(frozen=True)
class Catalog:
    protected: tuple[str, ...]
    copies: list[Copy] = field(default_factory=list)  # of each name, the newest comes first
    nbytes: int = 0  # that all of them take on the fullest host. They share what is equal

    def newest(self, name: str) -> Copy | None:
        return next((copy for copy in self.copies if copy.name == name), None)


def join(protected: tuple[str, ...], by_rank: Sequence[tuple[int, dict[str, Listing]]]) -> Catalog:
    """`by_rank` has a number for each rank's machine, and the rank's listings."""
    copies, totals = [], Counter[int]()
    for machine, listings in by_rank:
        totals[machine] += sum(listing.nbytes for listing in listings.values())
    for series, listing in by_rank[0][1].items() if by_rank else ():
        parts = [(machine, one) for machine, own in by_rank if series in own for one in own[series].versions]
        for version in listing.versions:
            same = [(machine, one) for machine, one in parts if one.id == version.id]
            if len(same) == len(by_rank):
                sizes = Counter[int]()
                for machine, one in same:
                    sizes[machine] += one.nbytes
                name, has_nan = series or version.id.name, any(one.has_nan for _, one in same)
                age = listing.now - version.taken
                copies.append(Copy(name, series != VARIABLES, age, version.step, max(sizes.values()), has_nan))
    return Catalog(protected, copies, max(totals.values(), default=0))
