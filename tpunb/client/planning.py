"""Plans: it has each compiled in a scratch process, here or on a host, and shows their progress."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.session.session import Session, new_id
from tpunb.client.session.transfer import check_expression, receive_all
from tpunb.model.errors import ConnectError, Interrupted, TpunbError
from tpunb.model.generations import SliceType, parse_type
from tpunb.planning.calls import free_names, parse_cell
from tpunb.planning.compiler_process import News, Scratch, has_libtpu, libtpu_exists_here
from tpunb.planning.meshes import fit_mesh, parse_mesh
from tpunb.planning.records import Plan, PlanJob
from tpunb.transport.serialization import pack
from tpunb.views.programs.plans import ComparisonView, PlanView

Types = str | Iterable[str]
MeshShape = str | Mapping[str, int] | None
_AT_ONCE = 3


class _ScratchOnHost:
    def __init__(self, session: Session, job: PlanJob) -> None:
        self._session, self._key = session, new_id()
        self._tend(job, False)

    def _tend(self, job: PlanJob | None, close: bool) -> Any:
        return self._session.remote.call("ask", 0, 12, "ask", "scratch", self._key, job, close)

    def news(self) -> News:
        return self._tend(None, False)

    def close(self) -> None:
        with contextlib.suppress(TpunbError):
            self._tend(None, True)


def _parse_types(types: Types) -> list[SliceType]:
    """`v5p-512:4x4x16` names a topology other than the usual one."""
    names = [name.partition(":") for name in (types.split(",") if isinstance(types, str) else types)]
    try:
        kinds = list(dict.fromkeys(parse_type(name, topology or None) for name, _, topology in names))
    except ConnectError as error:
        raise TpunbError(str(error).replace("add --topology ", "add :").replace("--topology", "the topology")) from None
    if not kinds:
        raise TpunbError("No slice type was named. Name at least one, such as v6e-16.")
    return kinds


def _compile(jobs: list[PlanJob], session: Session | None) -> PlanView | ComparisonView:
    progress, waiting = Progress("Asking the TPU compiler", in_turn=False), list(jobs)
    running: dict[SliceType, Scratch | _ScratchOnHost] = {}
    plans: dict[SliceType, Plan] = {}
    printed: set[str] = set()
    try:
        while waiting or running:
            while waiting and len(running) < _AT_ONCE:
                job = waiting.pop(0)
                running[job.type] = _ScratchOnHost(session, job) if session else Scratch(job)
            for kind, scratch in list(running.items()):
                news = scratch.news()
                progress.stage(f"{kind.name} ({kind.topology_name})", news.stage)
                if news.result is not None:
                    running.pop(kind).close()
                    frontend.write("stdout", "" if news.output in printed else news.output)
                    printed.add(news.output)
                    if isinstance(news.result, TpunbError):
                        raise news.result
                    plans[kind] = news.result
            time.sleep(0.2)
    except KeyboardInterrupt:
        raise Interrupted("Stopped compiling. Nothing else was touched.") from None
    finally:
        for scratch in running.values():
            scratch.close()
        progress.clear()
    views = [PlanView(plans[job.type]) for job in jobs]
    return ComparisonView(views) if len(views) > 1 else views[0]


def plan_call(session: Session, types: Types, call: str, mesh: MeshShape) -> PlanView | ComparisonView:
    kinds, sizes = _parse_types(types), None if mesh is None else parse_mesh(mesh)
    replies = session.request("portable", call=check_expression(call))
    portable, live = receive_all(session, {0: replies[0]})[0]
    if sizes is None and live:  # the first axis grows or shrinks
        sizes = live.shape | {live.axis_names[0]: -1}
    explicit = live.explicit if live else ()
    return _compile(
        [PlanJob(k, sizes and fit_mesh(sizes, k), call=portable, explicit=explicit) for k in kinds], session
    )


def plan_cell(
    types: Types, code: str, mesh: MeshShape, variables: Mapping[str, Any], session: Session | None
) -> PlanView | ComparisonView:
    kinds, sizes = _parse_types(types), None if mesh is None else parse_mesh(mesh)
    parse_cell(code, "<plan>")
    if not has_libtpu() and session is None:
        remedy = "Run `tpunb install-libtpu`" if libtpu_exists_here() else "It exists only for Linux on x86-64"
        raise TpunbError(
            f"Planning needs the TPU compiler, libtpu, which isn't here. {remedy}. "
            "With a connection (%tpu_connect), the plan runs on the cluster instead."
        )
    used = free_names(code) & variables.keys() - ({"mesh"} if sizes else set())
    values = {name: variables[name] for name in used}
    if "jax" in sys.modules:  # otherwise none of them is JAX's
        values = importlib.import_module("tpunb.backends.jax.planning.pickling").carry(
            values, "the notebook's variables"
        )
    job = PlanJob(kinds[0], None, code, pack(values, "the variables").copy())
    jobs = [dataclasses.replace(job, type=kind, mesh=sizes and fit_mesh(sizes, kind)) for kind in kinds]
    return _compile(jobs, None if has_libtpu() else session)
