"""Starts from the arrays that the latest step gave. The variables that hold those are the weights."""

from __future__ import annotations

import ast
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tpunb.backends.base import Backend
from tpunb.backends.capabilities import Launched
from tpunb.process import frames
from tpunb.process.background import log_errors
from tpunb.process.references import statements
from tpunb.process.references.statements import Level
from tpunb.runtime.frame_variables import locals_of

_LEAST_SHARE = 0.01  # of the largest variable's bytes. A smaller one is such a thing as a key or a loss


class Holder(NamedTuple):
    """A variable with weights in it."""

    frame: FrameType
    name: str
    value: Any
    is_global: bool
    sizes: dict[int, int]  # the bytes of each of those arrays, by its id

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def is_users(self) -> bool:
        return frames.is_user_file(self.frame.f_code.co_filename)


@dataclass
class LatestStep:
    """What a request's step gave last. It keeps no array alive."""

    program: Launched | None = None
    outputs: Sequence[weakref.ref[Any]] = ()  # some of them, if there are many
    count: int = 0  # of that program's launches
    # The variables that held those, once they have been looked for. They stay the weights if a pause assigns them.
    known: list[tuple[CodeType, str]] = field(default_factory=list)


def find_weights(backend: Backend, step: LatestStep, stack: Sequence[Level]) -> list[Holder]:
    """The variables that hold the newest weights, the user's first. A library's count only for what those lack."""
    if step.program is None or not step.program.weight[0]:
        return []
    newest = [array for ref in step.outputs if (array := ref()) is not None]
    ids = set(map(id, newest))
    alike = [(level, list(_holders(backend, step.program, level.frame))) for level in reversed(stack)]
    if found := [one for _, own in alike for one in own if (one.frame.f_code, one.name) in step.known]:
        return found
    for level, own in alike:
        given = [one for one in own if not ids.isdisjoint(one.sizes)]
        found += _carried_instead(level, own, given) or sorted(given, key=lambda one: not _is_carried(level, one))
    if not found:  # the loop has made others of them, as by clipping
        found = next((carried for level, own in alike if (carried := _carried_instead(level, own, None))), [])
    found = _without_repeats(found)
    step.known = [(one.frame.f_code, one.name) for one in found]
    return found


def _holders(backend: Backend, program: Launched, frame: FrameType) -> Iterator[Holder]:
    """The variables that have live arrays of the types which the step both takes and gives."""
    own, code = locals_of(frame), frame.f_code
    names = code.co_names if frames.is_user_file(code.co_filename) else ()
    for name, value in ({name: frame.f_globals[name] for name in names if name in frame.f_globals} | own).items():
        with log_errors("looking for weights in a variable"):  # the user's objects can raise when they are looked at
            leaves = [leaf for _, leaf in backend.arrays.leaves(value, skim=True) if program.is_state(leaf)]
            arrays = {id(leaf): array for leaf in leaves if (array := backend.arrays.as_array(leaf))}
            sizes = {
                key: math.prod(one.shape) * one.dtype.itemsize for key, one in arrays.items() if not one.is_deleted
            }
            if sizes:
                yield Holder(frame, name, value, name not in own, sizes)


def _is_carried(level: Level, holder: Holder) -> bool:
    """Whether each round of the frame's loop begins with this variable's value from the round before."""
    return statements.is_read_first(holder.name, sorted(level.next_round, key=lambda one: one.lineno))


def _carried_instead(level: Level, alike: list[Holder], given: list[Holder] | None) -> list[Holder]:
    """Where the step gives only something from which the loop makes the weights, such as gradients: the weights."""
    if given is not None:
        main = max(given, key=lambda one: one.nbytes, default=None)
        if main is None or any(_is_carried(level, one) and _is_large(one, main) for one in given):
            return []
        values = [one.value for one in level.next_round if isinstance(one, ast.Assign)]
        parts = [part for value in values for part in getattr(value, "elts", [value])]
        if any(isinstance(part, ast.Name) and part.id in {one.name for one in given} for part in parts):
            return []  # it is only about to be given another name
    return [one for one in alike if _is_carried(level, one)]


def _is_large(holder: Holder, largest: Holder) -> bool:
    is_scalar = max(holder.sizes.values()) <= 8 < largest.nbytes
    return holder.nbytes >= _LEAST_SHARE * largest.nbytes and not is_scalar


def _without_repeats(holders: list[Holder]) -> list[Holder]:
    ranked = sorted(holders, key=lambda one: (not one.is_users, -one.nbytes))
    largest = max(holders, key=lambda one: one.nbytes, default=None)
    chosen: list[Holder] = []
    for holder in ranked:
        if holder.is_users:
            is_new = all(holder.sizes != other.sizes for other in chosen)
        else:
            added = {key: size for key, size in holder.sizes.items() if all(key not in one.sizes for one in chosen)}
            is_new = bool(added and largest and _is_large(holder._replace(sizes=added), largest))
        if is_new and largest and _is_large(holder, largest):
            chosen.append(holder)
    return chosen
