"""Where each array that spans hosts came from. With that, hosts can compare their arrays without reading them.

The call that made an array is its *maker*. Three numbers of the maker say whether the hosts hold the same array:

- `name` stands for the steps that led to the array. It is equal on hosts that took the same steps.
- `digest` stands for the values of which every host gave a whole copy, such as a learning rate. It is equal on hosts
  that gave the same values.
- `balance` stands for the shards of which only some hosts gave a copy. Hosts hold different shards, so this number
  differs between them. Instead, it adds up to zero over all hosts if the copies of each shard were equal.

A vote compares all three for a program's arguments. Once it has passed, the outputs need only a name. A program
that each host could run alone mixes nothing, and may be given anything. Its outputs inherit the three numbers.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from tpunb.model.stacks import Site

MODULUS = 2**61 - 1  # balances are added modulo this prime
_serials = itertools.count()


def number_for(value: object) -> int:
    """A hash of a value's repr. Unlike Python's own hash of a text, it is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(value).encode())


class Kind(enum.Enum):
    VALUE = enum.auto()  # a number or an array that each host has for itself, and gives to a program
    BUILT = enum.auto()  # an array that the hosts put together from their own data
    COMPUTED = enum.auto()  # the output of a program


@dataclass(eq=False, slots=True)
class Maker:
    kind: Kind
    what: str  # describes the program, gives a built array's type, or shows the value
    site: Site = ()
    name: int = 0
    digest: int = 0
    balance: int = 0
    request_id: str = ""
    is_provisional: bool = False  # other arrays may have the same name, until a vote gives this one its own
    vote: int = 0  # stands for the launch itself; unlike its name, no other launch has it
    first_name: int = field(init=False)
    serial: int = field(default_factory=_serials.__next__)  # a later maker has a greater one

    def __post_init__(self) -> None:
        self.first_name = self.name

    @property
    def was_provisional(self) -> bool:
        """Whether its first name is provisional. Unlike `is_provisional`, this doesn't change with a vote."""
        return self.is_provisional or self.name != self.first_name


Origin = tuple[Maker, int]  # an array's maker, and the array's position among that maker's outputs


class Inputs(NamedTuple):
    """The three numbers of several arrays together."""

    name: int = 0
    digest: int = 0
    balance: int = 0


def combine(origins: Sequence[Origin], on_other_thread: bool = False) -> Inputs:
    """Sums up a program's arguments.

    Other threads than the cell's use first names, as each host's thread would see a renaming at another moment.
    """
    if on_other_thread:
        name = hash(tuple([(maker.first_name, position) for maker, position in origins]))
    else:
        name = hash(tuple([(maker.name, position) for maker, position in origins]))
    digest = balance = 0
    for place, (maker, _) in enumerate(origins):
        if maker.digest:
            digest = hash((digest, place, maker.digest))
        if maker.balance:
            balance += maker.balance * hash((name, place))  # weighted, so that two differences can't cancel out
    return Inputs(name, digest, balance % MODULUS)


def inherit(
    maker: Maker, program: int, arguments: Sequence[Origin], trusts_replicas: bool, on_other_thread: bool
) -> None:
    """Names the outputs of a program that could run alone. They get the same numbers whether it does or not."""
    name, digest, balance = combine(arguments, on_other_thread)
    maker.name = maker.first_name = hash((program, name))
    maker.is_provisional = any(one.was_provisional if on_other_thread else one.is_provisional for one, _ in arguments)
    if not trusts_replicas:
        maker.digest, maker.balance = digest, balance


def share_of_balance(digest: int, holders: Sequence[int], rank: int) -> int:
    """What one of the ranks that hold a shard adds to the balance. Equal digests give shares that add up to zero."""
    weight = 1 - len(holders) if rank == holders[0] else 1
    return weight * digest % MODULUS


def is_balanced(balances: Iterable[int]) -> bool:
    return sum(balances) % MODULUS == 0


def rename(origins: Sequence[Origin], name: int, are_new: bool = False) -> bool:
    """Gives provisional arrays names of their own, once all hosts are known to hold them in the same places.

    Arrays that `are_new` have not been seen by the user's code yet. They are all renamed, for other threads too.
    Returns whether any array was renamed.
    """
    has_renamed = False
    for place, (maker, _) in enumerate(origins):
        if maker.is_provisional or are_new:
            maker.name, maker.is_provisional, has_renamed = hash((name, place)), False, True
        if are_new:
            maker.first_name = maker.name
    return has_renamed
