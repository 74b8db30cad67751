"""How a rank that prints an array gets the elements that other ranks hold.

Threads answer, and nothing is launched across hosts. So it makes no difference whether the others print too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tpunb.protocol.topics import Topic


@dataclass(frozen=True)
class Wanted:
    """Some elements of an array, and how far the rank that wants them has come."""

    name: tuple[int, ...]  # stands for the array and the selection; equal names mean equal elements
    positions: Any
    request_id: str
    common_votes: int


@dataclass(frozen=True)
class Part:
    """What one rank holds of the wanted elements."""

    name: tuple[int, ...]
    rank: int
    pieces: bytes | None  # pickled; None if the rank doesn't have the array


@dataclass(frozen=True)
class Printing:
    """A rank is printing. It gives its own part, as it may drop the array before a slower rank asks for it."""

    ticket: int
    wanted: Wanted
    own: Part
    holders: frozenset[int]  # the ranks that have the rest


@dataclass(frozen=True)
class Parts:
    ticket: int
    pieces: list[bytes]


PRINTING = Topic[Printing]("printing")  # from a worker to the controller
PART_WANTED = Topic[Wanted]("part wanted")  # from the controller to the holders
PART_GIVEN = Topic[Part]("part given")  # their answers
PARTS_GATHERED = Topic[Parts]("parts gathered")  # from the controller to the rank that prints
