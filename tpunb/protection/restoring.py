"""Gives variables the values of their copies, on all ranks or on none."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tpunb.backends.capabilities import Copying, Mutability
from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError
from tpunb.process.references.graph import Graph
from tpunb.protection.assembly import Assembler
from tpunb.protection.rejoining import Rejoined, rejoin
from tpunb.protection.series import Series
from tpunb.protection.sharing.holds import Holds
from tpunb.protection.workshop import workshop_of
from tpunb.runtime.context import Runtime
from tpunb.transport.vault import Version

_HISTORY = {"In", "Out"}  # IPython's
_MOST_SEARCHED = 1_000_000


class Target(NamedTuple):
    version: Version
    holder: dict[str, Any]  # usually the cells' variables
    name: str


class Neighbours(NamedTuple):
    """The protected variables that keep their values, and may share parts with the targets."""

    values: Mapping[str, Any]
    holds: Holds


def restore(
    runtime: Runtime, series: Series, targets: Sequence[Target], neighbours: Neighbours, peers: Peers, is_undo: bool
) -> tuple[list[str], Rejoined]:
    """The list has what went wrong for each target on any rank, which is empty if it was restored."""
    around = workshop_of(runtime).around
    names = {target.name for target in targets if target.holder is runtime.namespace} | _HISTORY
    # After `model = teacher`, going back must not write into the teacher. What a replay has put into a list has no
    # training to lose, and should see the restored weights.
    others = [value for name, value in runtime.namespace.items() if name not in names and name[0] != "_"]
    spared = _held_by(others, is_deep=is_undo) | (_mutable_arrays_in(others, around.backend) if is_undo else set())
    del others  # whose arrays may have to give way
    neighbours.holds.give_up([target.version.id.name for target in targets])
    assembler = Assembler(around, spared, defers=runtime.backend.parking is not None)
    gc.collect()  # or a model that nobody has any more would be taken for the one to fill
    state, problems = runtime.own_thread("restore"), []
    was_interruptible, state.interruptible = state.interruptible, False  # half a restore would be a torn value
    try:
        for target in targets:
            problems.append(_restore_one(runtime, series, target, assembler, peers))
            if not problems[-1]:
                runtime.adopt(target.holder[target.name])
        done = {target.version.id.name: target for target, problem in zip(targets, problems) if not problem}
        values = {**neighbours.values, **{key: target.holder[target.name] for key, target in done.items()}}
        links = {key: series.links_of(target.version) for key, target in done.items()}
        rejoined = rejoin(values, links, around, peers, neighbours.holds)
        for key, target in done.items():
            target.holder[target.name] = rejoined.values[key]
    finally:
        state.interruptible = was_interruptible
    return problems, rejoined


def _restore_one(runtime: Runtime, series: Series, target: Target, assembler: Assembler, peers: Peers) -> str:
    """Where arrays can be parked, all ranks keep the value they had if any of them fails."""
    (version, holder, name), parking = target, runtime.backend.parking
    old: dict[str, Any] = {}
    new, problem = {}, ""
    try:
        with series.reading(version, assembler, holder.get(name)) as make:
            # The devices may have no room for both values. So the old one gives way, or else it goes first.
            if parking and name in holder:
                old[name] = holder[name]
            holder.pop(name, None)
            with parking.offering([old, *assembler.to_fill]) if parking else contextlib.nullcontext():
                new[name] = make()
    except Exception as error:
        problem = str(error) if isinstance(error, TpunbError) else f"{type(error).__name__}: {error}"
    try:
        problem = next(filter(None, peers.tally(problem[:300])), "")
    finally:
        assembler.finish(is_wanted=not problem)
        holder.update(old if problem and parking else new)
        old.clear()
        new.clear()
    if parking and parking.bring_back([runtime.namespace, holder], is_pressing=True):
        runtime.failures.returns.expect()
    return problem


def _mutable_arrays_in(values: Sequence[Any], backend: Copying) -> set[int]:
    """Their ids, however deep they lie. What JAX itself holds, as for a jitted function, is left out."""
    held = Graph(values, type(None), barred=("tpunb", "IPython", "jaxlib")).objects
    return {id(one) for one in held if backend.mutability(one)[0] is Mutability.ARRAY}


def _held_by(values: Iterable[Any], is_deep: bool) -> set[int]:
    """The ids of the values, and perhaps of all that is in their lists and dicts."""
    held, waiting = set[int](), deque(values)
    while waiting and len(held) < _MOST_SEARCHED:
        if id(value := waiting.popleft()) not in held:
            held.add(id(value))
            if is_deep and isinstance(value, list | tuple | dict):
                waiting.extend(itertools.islice(value.values() if isinstance(value, dict) else value, 1000))
    return held
