"""What ranks vote on, and what they are told."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpunb.model.stacks import Site

Group = tuple[int, ...] | range | None  # of ranks; None is all


def as_group(ranks: tuple[int, ...], world_size: int) -> Group:
    """Each of these sorted ranks sends it with every vote, so it is a range where it can be."""
    if len(ranks) == world_size:
        return None
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if ranks[1:] else 1)
    return spaced if tuple(spaced) == ranks else ranks


class Safety(enum.IntEnum):
    """Places where an interrupted host can stop, safest first."""

    TOP_LEVEL = 1
    LOOP = 2
    LAUNCH = 3
    ANYWHERE = 4


class Offer(NamedTuple):
    """What a rank is about to do, and waits to have agreed."""

    kind: str  # "launch", "step", "gather", "collect", "tally", or "pause" at a place where it could stop
    group: Group  # the ranks that must agree
    identity: Any
    site: Site
    what: str
    payload: Any = None


class Boundary(NamedTuple):
    """What the ranks do between two steps."""

    preempted: bool = False
    end: bool = False
    serving: tuple[int, ...] | None = None  # the ranks that first run another request; empty is all


class Answer(NamedTuple):
    verdict: str  # "go", "refuse" or "stop"
    interrupting: bool = False
    payload: Any = None


@dataclass(frozen=True)
class Divergence:
    reason: str  # "left", "absent", "program", "line" or "cycle"
    offers: dict[int, Offer]
