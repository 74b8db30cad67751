"""Finds which parts some variables have in common."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from tpunb.protection.sharing.holds import Holds
from tpunb.protection.sharing.parts import Parts, Path


class Link(NamedTuple):
    """A variable's part at `path` is also the variable `other`'s."""

    path: Path
    other: str
    other_path: Path
    token: str  # which object that is, if it is held


def find_links(values: Mapping[str, Any], opaque: Set[type], holds: Holds | None) -> dict[str, tuple[Link, ...]]:
    """What lies only inside a shared part needs no link of its own. `holds` is left with just the linked parts."""
    parts = {name: Parts(values[name], opaque) for name in sorted(values)} if len(values) > 1 else {}
    links: dict[str, list[Link]] = {name: [] for name in values}
    sharers: dict[str, set[str]] = {}
    for (name, ours), (other, theirs) in itertools.combinations(parts.items(), 2):
        if common := ours.changeable & theirs.changeable:
            linked = sorted(ours.ways_into(common) | theirs.ways_into(common), key=ours.positions.__getitem__)
            paths, other_paths = ours.paths(linked), theirs.paths(linked)
            for one in linked:
                token = holds.token(ours.objects[ours.positions[one]]) if holds else ""
                sharers.setdefault(token, set()).update((name, other))
                links[name].append(Link(paths[one], other, other_paths[one], token))
                links[other].append(Link(other_paths[one], name, paths[one], token))
    if holds:
        holds.keep_only(sharers)
    return {name: tuple(found) for name, found in links.items()}
