"""Turns a call into plans: for some types of slice, for all their meshes, and for the smallest slice that fits."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tpunb.arrays.layout import MeshInfo
from tpunb.backends.specs import PACK_PLAN_VARIABLES, PLAN_TARGET
from tpunb.client.programs.compiling import STOPPED, compile_plans, compiling
from tpunb.client.session.session import Session
from tpunb.client.values import check_expression
from tpunb.model.errors import ConnectError, Interrupted, TpunbError
from tpunb.model.generations import SliceType, parse_type
from tpunb.ops.programs.calls import MakeAbstractCall
from tpunb.planning import growth
from tpunb.planning.calls import free_names, parse_cell
from tpunb.planning.libtpu import has_libtpu
from tpunb.planning.meshes import all_meshes, fit_mesh, is_search, parse_mesh, spell
from tpunb.planning.records import Indivisible, Plan, PlanJob
from tpunb.protocol.requests import new_id
from tpunb.transport.serialization import pack
from tpunb.views.programs.plan import PlanView
from tpunb.views.programs.plans import ComparisonView, Failure, SearchView

Types = str | Iterable[str]
MeshShape = str | Mapping[str, int] | None
Planned = PlanView | ComparisonView | SearchView


def plan_call(session: Session, types: Types, call: str, mesh: MeshShape, tokens_per_step: float | None) -> Planned:
    """Plans a call whose function and arguments are on the hosts."""
    kinds, sizes = _parse_types(types), None if mesh is None else parse_mesh(mesh)
    _check_tokens(tokens_per_step)
    abstract = session.run(MakeAbstractCall(check_expression(call)))[0]
    assert abstract
    live = abstract.mesh
    if sizes is None and live:  # the first axis grows or shrinks
        sizes = live.shape | {live.axis_names[0]: -1}
    make_job = functools.partial(PlanJob, explicit=live.explicit if live else (), call=abstract.call.copy())
    return _Planner(make_job, sizes, tokens_per_step, session, live if mesh is None else None).plan(kinds)


def plan_cell(
    types: Types,
    code: str,
    mesh: MeshShape,
    variables: Mapping[str, Any],
    session: Session | None,
    tokens_per_step: float | None = None,
) -> Planned:
    """Plans the last line of a cell. That is done on this machine, unless only a real slice's host has libtpu."""
    kinds, sizes = _parse_types(types), None if mesh is None else parse_mesh(mesh)
    _check_tokens(tokens_per_step)
    parse_cell(code, "<plan>")
    read = free_names(code)
    if is_search(sizes) and "mesh" not in read:
        raise TpunbError(
            "A search gives the cell each mesh as the variable `mesh`, and this cell doesn't read it. Use `mesh` in "
            "place of building one."
        )
    used = read & variables.keys()
    if sizes:
        used.discard("mesh")  # the target's takes its place
    values = {name: variables[name] for name in used}
    if "jax" in sys.modules:  # otherwise none of them is JAX's
        values = PACK_PLAN_VARIABLES.load()(values, "the notebook's variables")
    make_job = functools.partial(PlanJob, cell=code, variables=pack(values, "the variables").copy())
    is_better_on_host = session and not session.info.simulated and not has_libtpu()
    return _Planner(make_job, sizes, tokens_per_step, session if is_better_on_host else None).plan(kinds)


def _parse_types(types: Types) -> list[SliceType]:
    """Reads slice types. A name such as `v5p-512:4x4x16` has a topology other than the usual one."""
    given = types.split(",") if isinstance(types, str) else list(types) if isinstance(types, Iterable) else [types]
    if not all(isinstance(name, str) for name in given):
        raise TpunbError(f"Can't read {types!r} as slice types. Give their names, such as 'v6e-16' or 'v6e-16,v5p-32'.")
    names = [name.partition(":") for name in given]
    try:
        kinds = list(dict.fromkeys(parse_type(name, topology or None) for name, _, topology in names))
    except ConnectError as error:
        raise TpunbError(str(error).replace("add --topology ", "add :").replace("--topology", "the topology")) from None
    if not kinds:
        raise TpunbError("No slice type was named. Name at least one, such as v6e-16.")
    return kinds


def _check_tokens(tokens: Any) -> None:
    if tokens is not None and not (isinstance(tokens, numbers.Real) and 0 < float(tokens) < math.inf):
        raise TpunbError(f"The tokens per step must be a number above 0, not {tokens!r}. Give batch size × length.")


@dataclass(frozen=True)
class _Planner:
    make_job: Callable[..., PlanJob]
    sizes: dict[str, int] | None
    tokens_per_step: float | None
    session: Session | None  # on whose host 0 the compilers run
    live: MeshInfo | None = None  # the mesh that `sizes` were derived from, if the user gave none

    def plan(self, kinds: list[SliceType]) -> Planned:
        if self.sizes and is_search(self.sizes):
            return self._search(kinds, self.sizes)
        plans = compile_plans(
            [self._job(kind, self.sizes and fit_mesh(self.sizes, kind)) for kind in kinds], self.session, self.live
        )
        found: dict[str, growth.Growth] = {}  # by generation, from the largest slice that is too small
        for plan in sorted(plans, key=lambda plan: -plan.type.chips):
            if plan.fits is False and plan.type.generation.name not in found:
                found[plan.type.generation.name] = self._grow(plan, self.sizes)
        views = [
            PlanView(plan, self.tokens_per_step, found[plan.type.generation.name] if plan.fits is False else None)
            for plan in plans
        ]
        return ComparisonView(views) if len(views) > 1 else views[0]

    def _job(self, kind: SliceType, sizes: dict[str, int] | None, is_candidate: bool = False) -> PlanJob:
        return self.make_job(new_id(), PLAN_TARGET, kind, sizes, is_candidate=is_candidate)

    def _grow(self, plan: Plan, sizes: dict[str, int] | None) -> growth.Growth:
        """Tries larger slices until one fits. Whatever goes wrong here, the plan itself is kept."""
        meshes = growth.candidates(plan, sizes)
        jobs = [self._job(kind, mesh, is_candidate=True) for kind in meshes for mesh in meshes[kind]]
        search = growth.Growth(plan)
        try:
            with compiling([jobs] if jobs else [], self.session, "Looking for a slice that fits", True) as results:
                for kind, its_meshes in meshes.items():
                    if search.note(kind, [result for _, result in itertools.islice(results, len(its_meshes))]):
                        break
        except KeyboardInterrupt:
            search.was_stopped = True
        return search

    def _search(self, kinds: list[SliceType], sizes: dict[str, int]) -> SearchView:
        jobs = [self._job(kind, mesh, is_candidate=True) for kind in kinds for mesh in all_meshes(sizes, kind)]
        plans: list[Plan] = []
        failures: list[Failure] = []
        try:
            with compiling([jobs], self.session, "Trying every mesh") as results:
                for job, result in results:
                    if isinstance(result, Plan):
                        plans.append(result)
                    else:
                        failures.append(Failure(job.type, job.mesh or {}, result))
        except KeyboardInterrupt:
            if not plans:
                raise Interrupted(STOPPED) from None
        if not plans:
            raise _why_none(failures, sizes)
        untried, larger = len(jobs) - len(plans) - len(failures), None
        if not untried and all(plan.fits is False for plan in plans):
            larger = self._grow(growth.nearest_to_fitting(plans), sizes)
        views = [PlanView(plan, self.tokens_per_step) for plan in plans]
        return SearchView(views, failures, untried, larger)


def _why_none(failures: list[Failure], sizes: dict[str, int]) -> TpunbError:
    other = next((one.error for one in failures if not isinstance(one.error, Indivisible)), None)
    return other or TpunbError(
        f"The arrays' shapes divide over no mesh of the form {spell(sizes)}. Pad them, or choose another slice. "
        f"With {spell(failures[0].mesh)}: {failures[0].error}"
    )
