"""Looks for the smallest slice of a generation on which a call would fit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType, larger_types
from tpunb.model.units import format_bytes
from tpunb.planning.meshes import all_meshes
from tpunb.planning.records import Indivisible, Plan

_ALL_TRIED = 16  # beyond this many sizes, only those that double the slice are tried


def candidates(plan: Plan, sizes: dict[str, int] | None) -> dict[SliceType, Sequence[dict[str, int] | None]]:
    """The larger slices that would fit if all memory were split, each with the meshes to try on it.

    A mesh grows along its axes of -1, or else along its first axis.
    """
    if sizes and -1 not in sizes.values():
        sizes = sizes | {next(iter(sizes)): -1}
    fewest = plan.type.devices * plan.memory.peak_range[0] / plan.memory.capacity
    found: dict[SliceType, Sequence[dict[str, int] | None]] = {}
    for kind in larger_types(plan.type):
        with contextlib.suppress(TpunbError):  # the other axes don't divide this slice
            if kind.devices >= fewest:
                found[kind] = all_meshes(sizes, kind) if sizes else [None]
    doublings = {plan.type.devices << times for times in range(16)}
    return {kind: found[kind] for number, kind in enumerate(found) if number < _ALL_TRIED or kind.devices in doublings}


def nearest_to_fitting(plans: Iterable[Plan]) -> Plan:
    """A plan that was too big to compile comes last, as only a part of its need is known."""
    return min(plans, key=lambda plan: (plan.traffic is None, plan.memory.peak / plan.memory.capacity))


@dataclass
class Growth:
    """What has been found so far. `note` takes the results of each slice's meshes, the smallest slice's first."""

    too_big: Plan  # the largest that is known to be
    fitting: Plan | None = None
    too_close: Plan | None = None  # the smallest that may fit
    unsplit_bytes: int | None = None  # set if this much, which is too much, doesn't shrink as the slice grows
    refusal: str = ""  # why the first candidate after `too_big` has no plan
    was_stopped: bool = False

    def note(self, kind: SliceType, results: Sequence[Plan | TpunbError]) -> bool:
        """Returns whether the search is over."""
        if not (plans := [one for one in results if isinstance(one, Plan)]):
            errors = [one for one in results if isinstance(one, TpunbError) and not isinstance(one, Indivisible)]
            why = last_line(errors[0]) if errors else "the arrays' shapes don't divide"
            self.refusal = self.refusal or f"On a {kind.name}, {why.rstrip('.')}."
            return bool(errors)
        result = nearest_to_fitting(plans)
        if len(result.mesh.device_ids) <= len(self.too_big.mesh.device_ids):
            self.refusal = "The cell's mesh doesn't grow with the slice. Build it from all of jax.devices()."
            return True
        if result.fits:
            self.fitting = result
        elif result.fits is None:
            if self.too_close and result.memory.peak >= self.too_close.memory.peak:
                return True
            self.too_close = self.too_close or result
        else:
            unsplit = _unsplit_bytes(self.too_big, result)
            self.too_big, self.refusal = result, ""
            self.unsplit_bytes = unsplit if unsplit > result.memory.capacity else None
        return bool(self.fitting or self.unsplit_bytes)

    def __str__(self) -> str:
        generation = self.too_big.type.generation.name
        maybe = f" A {self.too_close.type.name} is too close to call." if self.too_close else ""
        if plan := self.fitting:
            need = f"mesh {plan.mesh} and about {format_bytes(plan.memory.peak)} per device (estimated)"
            return f"The smallest {generation} that would fit is a {plan.type.name}, with {need}.{maybe}"
        if self.too_close:
            return (
                f"The smallest {generation} that may fit is a {self.too_close.type.name}, which is too close to call."
            )
        if self.was_stopped:
            return "The search for a larger slice was stopped."
        if self.unsplit_bytes:
            return (
                f"No larger {generation} would fit with a mesh of this form: about {format_bytes(self.unsplit_bytes)} "
                "per device doesn't shrink as the slice grows."
            )
        return f"No larger {generation} was found to fit. {self.refusal}".rstrip()


def last_line(error: TpunbError) -> str:
    """The line of an error that says most. In a traceback, that is the exception."""
    first, *rest = str(error).splitlines() or [""]
    is_traceback = first.startswith("Planning for")
    return next((line for line in rest if is_traceback and not line.startswith(" ")), first)[:200]


def _unsplit_bytes(smaller: Plan, larger: Plan) -> int:
    """What an endless slice would need, if the need is a fixed part and a part that is split between the devices."""
    if smaller.traffic and larger.traffic and smaller.compiler == larger.compiler:
        first, second = smaller.memory.peak_range[0], larger.memory.peak_range[0]
    else:
        first, second = smaller.memory.arguments, larger.memory.arguments
    few, many = smaller.type.devices, larger.type.devices
    return min(second, (second * many - first * few) // (many - few))
