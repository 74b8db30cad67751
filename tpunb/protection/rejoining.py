"""Has restored variables share again what their copies shared.

A part is shared again if the other variable has it with the same contents. If it has other contents, and is the very
object that both variables have had until now, it goes back for both. Otherwise each keeps exactly its own value.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tpunb.arrays.values import digest
from tpunb.backends.training import Peers
from tpunb.process.references.replacing import replace
from tpunb.protection.sharing.holds import Holds
from tpunb.protection.sharing.links import Link
from tpunb.protection.sharing.parts import Parts, can_refill, refill
from tpunb.protection.snapshots import dump, essence_of
from tpunb.protection.surroundings import Surroundings


@dataclass
class Rejoined:
    values: dict[str, Any]
    # Each of these pairs has a restored variable first.
    taken_back: set[tuple[str, str]] = field(default_factory=set)  # the second has changed with it
    parted: set[tuple[str, str]] = field(default_factory=set)  # they had a part in common, which differs between them


def rejoin(
    values: Mapping[str, Any],
    links: Mapping[str, Sequence[Link]],
    around: Surroundings,
    peers: Peers,
    holds: Holds | None = None,
) -> Rejoined:
    """`links` has an entry for each of `values` that was restored. All ranks call this, and join the same parts."""
    joiner = _Joiner(Rejoined(dict(values)), links, around, holds)
    if True in peers.tally(any(links.values())):
        for name in sorted(links):
            joiner.join(name, peers)
    return joiner.outcome


def _contents(value: Any, around: Surroundings) -> object:
    """It is equal for values that hold the same on this rank."""
    try:
        snapshot = dump(value, around)
        shards = (shards for array in snapshot.arrays for shards in around.backend.shards_of([array], False))
        numbers = [{place: digest(read()) for place, read in one.items()} for one in shards]
        return essence_of(value, snapshot, around), snapshot.buffers, numbers
    except Exception:  # as when an array has been donated
        return object()


class _Joiner:
    def __init__(
        self, outcome: Rejoined, links: Mapping[str, Sequence[Link]], around: Surroundings, holds: Holds | None
    ) -> None:
        self.outcome, self._links, self._around, self._holds = outcome, links, around, holds
        self._claimed: set[int] = set()  # the ids of parts that hold what a restored variable must have

    def _links_of(self, name: str) -> list[Link]:
        """Of two that were restored, the later takes the earlier's parts, whichever copy says that they shared."""
        earlier = [other for other in self._links if other < name]
        settled = self.outcome.values.keys() - self._links.keys() | set(earlier)
        told = [
            Link(link.other_path, other, link.path, link.token)
            for other in earlier
            for link in self._links[other]
            if link.other == name
        ]
        return list({link[:2]: link for link in (*told, *self._links[name]) if link.other in settled}.values())

    def _still_shared(self, name: str, link: Link) -> Any:
        if self._holds and link.other not in self._links:
            sharers = self._holds.sharers.get(link.token, ())
            return self._holds.find(link.token) if name in sharers and link.other in sharers else None
        return None

    def join(self, name: str, peers: Peers) -> None:
        values = self.outcome.values
        parts_of = functools.cache(lambda one: Parts(values[one]))
        pairs, verdicts = {}, set()
        for link in self._links_of(name):
            ours, shared = parts_of(name).at(link.path), self._still_shared(name, link)
            theirs = parts_of(link.other).at(link.other_path) if shared is None else shared
            if ours is None or type(ours) is not type(theirs):
                continue
            key = link.path, link.other
            pairs[key] = ours, theirs, link.token
            if ours is theirs or _contents(ours, self._around) == _contents(theirs, self._around):
                verdicts.add((key, "equal"))
            if shared is not None and id(shared) not in self._claimed and can_refill(shared, ours):
                verdicts.add((key, "fill"))
            if shared is not None or link.other in self._links:
                verdicts.add((key, "belongs to both"))
        agreed = frozenset.intersection(*peers.tally(frozenset(verdicts)))
        replacements, fills = dict[int, Any](), []
        for key, (ours, theirs, token) in pairs.items():
            is_equal, other = (key, "equal") in agreed, key[1]
            if not is_equal and (key, "fill") not in agreed:
                self.outcome.parted |= {(name, other)} if (key, "belongs to both") in agreed else set()
            elif replacements.setdefault(id(ours), theirs) is theirs:
                self._claimed.add(id(theirs))
                if self._holds and token:
                    self._holds.assign(token, theirs)
                if not is_equal:
                    fills.append((theirs, ours))
                    self.outcome.taken_back.add((name, other))
        if replacements:
            replace(parts_of(name), replacements)
            values[name] = parts_of(name).value
        for theirs, ours in fills:
            refill(theirs, ours)
