"""Installs the guard's hooks. This module is the backend's `Launches`."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any

import jax
import numpy as np

from tpunb.backends.jax import arrays
from tpunb.backends.jax.guard import failures, locations, moves, orbax, recording, stamps, threads, voting, waits
from tpunb.backends.jax.guard.programs import Programs, fingerprints_must_match
from tpunb.backends.jax.hooks import compilations, launching
from tpunb.backends.jax.hooks.followers import Stage
from tpunb.guard.guard import Guard, Held
from tpunb.guard.origins import Maker, Origin
from tpunb.guard.votes import Group
from tpunb.process import hooks
from tpunb.process.patches import Patches

_LARGE_BYTES = 2**24


def is_launching(frame: FrameType) -> bool:
    return launching.is_launching(frame)


def origin(leaf: Any) -> tuple[Group, Origin] | None:
    array = launching.plain_array(leaf)
    if not stamps.spans_hosts(array) or array.is_deleted():
        return None
    return stamps.holders(array), stamps.origin_of(array)


def origins(value: Any, quickly: bool) -> Held:
    leaves = arrays.leaves(value, skim=quickly)
    if quickly:
        leaves = [(path, leaf) for path, leaf in leaves if stamps.known_origin(leaf)]
    held: Held = {}
    for path, leaf in sorted(leaves, key=lambda pair: pair[0]):
        if found := origin(leaf):
            held.setdefault(found[0], {})[path] = found[1]
    return held


def own_value(value: Any) -> Maker | None:
    array = launching.plain_array(value)
    if isinstance(array, np.ndarray | np.generic):
        is_at_hand = not array.dtype.hasobject
    else:
        is_at_hand = (
            arrays.is_array(array) and array.is_fully_addressable and not array.is_deleted() and array.is_ready()
        )
    return stamps.origin_of(value)[0] if is_at_hand and array.nbytes <= _LARGE_BYTES else None


def install(guard: Guard) -> str | None:
    """Returns a warning if the guard is off."""

    def follow_programs(_: Patches) -> None:
        programs = Programs()
        compilations.listeners.append(programs.note)
        launching.listen(Stage.GUARD, functools.partial(voting.follow, guard, programs), hooks.JAX_PROGRAMS)
        if jax.default_backend() == "cpu":
            launching.listen(Stage.CHIP, functools.partial(recording.follow, guard, programs), hooks.JAX_PROGRAMS)

    if not (compilations.install() and launching.install() and hooks.JAX_PROGRAMS.install(follow_programs)):
        return (
            f"The guard can't hook JAX {jax.__version__}, so cells run unguarded and hosts that diverge "
            "will hang. Upgrade tpunb, or use an older JAX."
        )
    hooks.JAX_ARRAY_BUILDERS.install(functools.partial(stamps.Builders, guard))
    hooks.JAX_MOVES.install(functools.partial(moves.install, guard))
    hooks.JAX_CALLBACKS.install(failures.hook_callbacks)
    hooks.JAX_NAN_SEARCH.install(failures.hook_search_for_nans)
    hooks.JAX_THREADS.install(threads.install)
    hooks.JAX_WAITS.install(functools.partial(waits.install, guard))
    hooks.JAX_LOCATIONS.install(_make_locations_alike)
    orbax.install(lambda value: guard.check("Orbax's save", "state", origins(value, quickly=False)))
    return None


def _make_locations_alike(patches: Patches) -> None:
    if fingerprints_must_match():
        locations.make_alike(patches, in_programs=locations.are_in_fingerprints())
