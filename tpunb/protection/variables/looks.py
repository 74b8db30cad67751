"""What a look at the protected variables finds, without reading a device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import xxhash

from tpunb.backends.training import Peers
from tpunb.guard import marks
from tpunb.guard.marks import Mark, Marker
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import name_ranks
from tpunb.protection.sharing.holds import Holds
from tpunb.protection.snapshots import Snapshot, take_apart, take_apart_together
from tpunb.protection.surroundings import Surroundings
from tpunb.protection.variables.homes import ABSENT
from tpunb.runtime.context import Runtime

_UNDEFINED = "it is not defined"
Shapes = frozenset[tuple[int, ...]]


class Look(NamedTuple):
    """A variable as it is now."""

    fingerprint: Hashable  # which stays equal while the value does, and what it shares
    snapshot: Snapshot | None = None
    problem: str = ""
    value: Any = None


def look_at(values: Mapping[str, Any], around: Surroundings, holds: Holds) -> dict[str, Look]:
    looks = dict.fromkeys(values, Look(_UNDEFINED, problem=_UNDEFINED))
    defined = {key: value for key, value in values.items() if value is not ABSENT}
    for key, found in take_apart_together(defined, around, holds).items():
        if isinstance(found, TpunbError):
            looks[key] = Look(str(found), problem=str(found))
        else:
            digests = tuple(xxhash.xxh3_128_digest(data) for data in (memoryview(found.body), *found.buffers))
            fingerprint = digests, tuple(map(around.backend.mark_of, found.arrays)), found.links
            looks[key] = Look(fingerprint, found, "", values[key])
    return looks


def shapes_in(snapshot: Snapshot) -> Shapes:
    """Scalars are left out, as a step makes arrays of numbers. So are a mesh's devices."""
    numbers = (array for array in snapshot.host_arrays if not array.dtype.hasobject)
    return frozenset(tuple(array.shape) for array in (*snapshot.arrays, *numbers)) - {()}


def has_shapes(value: Any, shapes: Shapes, around: Surroundings) -> bool:
    try:
        return not shapes or shapes_in(take_apart(value, "", around)) == shapes
    except TpunbError:
        return False


def find_problems(runtime: Runtime, looks: Mapping[str, Look], peers: Peers) -> dict[str, str]:
    """Why any of them is not one whole value on all ranks. All ranks call this."""
    marker, own_marks = Marker(trusts_replicas=True), list[Mark]()
    for key, look in looks.items():
        held = runtime.origins(look.value, quickly=True)
        own_marks += [marker.mark(key, group, *arrays.values()) for group, arrays in held.items()]
        if not held and not look.problem:
            own_marks.append(marks.own_mark(key))
    reports = peers.all_gather(({key: look.problem for key, look in looks.items() if look.problem}, own_marks))
    problems = {}
    for alike in marks.collate({rank: theirs for rank, (_, theirs) in enumerate(reports)}):
        if marks.differ(alike, peers.count):
            problems[next(iter(alike.values())).label] = "it differs between the hosts"
    for key in looks:
        if ranks := [rank for rank, (theirs, _) in enumerate(reports) if key in theirs]:
            where = f" on {name_ranks(ranks)}" if len(ranks) < peers.count else ""
            problems[key] = reports[ranks[0]][0][key] + where
    return problems
