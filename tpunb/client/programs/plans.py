"""Has plans compiled, here or on a host, shows their progress, and makes their view."""

from __future__ import annotations

import contextlib
import queue
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tpunb.backends.specs import PACK_PLAN_VARIABLES, PLAN_TARGET
from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.session.session import Session
from tpunb.client.values import check_expression
from tpunb.model.errors import ConnectError, Interrupted, TpunbError
from tpunb.model.generations import SliceType, parse_type
from tpunb.ops.programs.calls import MakeAbstractCall
from tpunb.ops.programs.plans import PLAN_NEWS, PLAN_ORDERS, CancelPlans, ServePlans
from tpunb.planning.calls import free_names, parse_cell
from tpunb.planning.compilers import Compilers
from tpunb.planning.libtpu import has_libtpu, libtpu_exists_here
from tpunb.planning.meshes import fit_mesh, parse_mesh
from tpunb.planning.records import CompilerNews, Plan, PlanJob
from tpunb.protocol.notebook import CheckHosts, CheckLease
from tpunb.protocol.requests import new_id
from tpunb.transport.serialization import pack
from tpunb.views.programs.plans import ComparisonView, PlanView

Types = str | Iterable[str]
MeshShape = str | Mapping[str, int] | None
Check = Callable[[], None]  # raises if no more news can come
_REDRAW_SECONDS = 0.5


def plan_call(session: Session, types: Types, call: str, mesh: MeshShape) -> PlanView | ComparisonView:
    """Plans a call whose function and arguments are on the hosts."""
    kinds, sizes = _parse_types(types), None if mesh is None else parse_mesh(mesh)
    abstract = session.run(MakeAbstractCall(check_expression(call)))[0]
    assert abstract
    live = abstract.mesh
    if sizes is None and live:  # the first axis grows or shrinks
        sizes = live.shape | {live.axis_names[0]: -1}
    explicit, parcel = live.explicit if live else (), abstract.call.copy()
    jobs = [
        PlanJob(new_id(), PLAN_TARGET, kind, sizes and fit_mesh(sizes, kind), explicit, call=parcel) for kind in kinds
    ]
    return _view_of(compile_plans(jobs, session))


def plan_cell(
    types: Types, code: str, mesh: MeshShape, variables: Mapping[str, Any], session: Session | None
) -> PlanView | ComparisonView:
    """Plans the last line of a cell. That is done on this machine if it has libtpu, and otherwise on a host."""
    kinds, sizes = _parse_types(types), None if mesh is None else parse_mesh(mesh)
    parse_cell(code, "<plan>")
    if not has_libtpu() and session is None:
        remedy = "Run `tpunb install-libtpu`" if libtpu_exists_here() else "It exists only for Linux on x86-64"
        raise TpunbError(
            f"Planning needs the TPU compiler, libtpu, which isn't here. {remedy}. "
            "With a connection (%tpu_connect), the plan runs on the cluster instead."
        )
    used = free_names(code) & variables.keys()
    if sizes:
        used.discard("mesh")  # the target's takes its place
    values = {name: variables[name] for name in used}
    if "jax" in sys.modules:  # otherwise none of them is JAX's
        values = PACK_PLAN_VARIABLES.load()(values, "the notebook's variables")
    parcel = pack(values, "the variables").copy()
    jobs = [
        PlanJob(new_id(), PLAN_TARGET, kind, sizes and fit_mesh(sizes, kind), cell=code, variables=parcel)
        for kind in kinds
    ]
    return _view_of(compile_plans(jobs, None if has_libtpu() else session))


def _parse_types(types: Types) -> list[SliceType]:
    """Reads slice types. A name such as `v5p-512:4x4x16` has a topology other than the usual one."""
    names = [name.partition(":") for name in (types.split(",") if isinstance(types, str) else types)]
    try:
        kinds = list(dict.fromkeys(parse_type(name, topology or None) for name, _, topology in names))
    except ConnectError as error:
        raise TpunbError(str(error).replace("add --topology ", "add :").replace("--topology", "the topology")) from None
    if not kinds:
        raise TpunbError("No slice type was named. Name at least one, such as v6e-16.")
    return kinds


def _view_of(plans: list[Plan]) -> PlanView | ComparisonView:
    views = [PlanView(plan) for plan in plans]
    return ComparisonView(views) if len(views) > 1 else views[0]


def compile_plans(jobs: list[PlanJob], session: Session | None) -> list[Plan]:
    """Compiles the jobs, on host 0 if a session is given. It raises the first error that any of them meets."""
    titles = {job.id: f"{job.type.name} ({job.type.topology_name})" for job in jobs}
    progress, inbox = Progress("Asking the TPU compiler", in_turn=False), queue.SimpleQueue[CompilerNews]()
    plans: dict[str, Plan] = {}
    printed: set[str] = set()
    try:
        with _on_host(jobs, inbox.put, session) if session else _here(jobs, inbox.put) as check:
            while len(plans) < len(jobs):
                news = _next_news(inbox, progress, check)
                if news.job_id not in titles:  # it belongs to an earlier call, which was interrupted
                    continue
                progress.stage(titles[news.job_id], news.stage)
                if news.output not in printed:  # each job runs the same cell
                    frontend.write("stdout", news.output)
                    printed.add(news.output)
                if isinstance(news.result, TpunbError):
                    raise news.result
                if news.result:
                    plans[news.job_id] = news.result
    except KeyboardInterrupt:
        raise Interrupted("Stopped compiling. Nothing else was touched.") from None
    finally:
        progress.clear()
    return [plans[job.id] for job in jobs]


def _next_news(inbox: queue.SimpleQueue[CompilerNews], progress: Progress, check: Check) -> CompilerNews:
    while True:
        try:
            return inbox.get(timeout=_REDRAW_SECONDS)
        except queue.Empty:
            progress.draw()
            check()


@contextlib.contextmanager
def _here(jobs: list[PlanJob], tell: Callable[[CompilerNews], None]) -> Iterator[Check]:
    compilers = Compilers(tell)
    try:
        for job in jobs:
            compilers.submit(job)
        yield lambda: None
    finally:
        compilers.cancel(job.id for job in jobs)
        compilers.wait()


@contextlib.contextmanager
def _on_host(jobs: list[PlanJob], tell: Callable[[CompilerNews], None], session: Session) -> Iterator[Check]:
    session.refresh()
    start_id = session.info.start_id

    def check() -> None:
        session.remote.call(CheckLease())
        session.remote.call(CheckHosts())
        session.refresh()
        if session.info.start_id != start_id:
            raise TpunbError("The slice was restarted while the plan was being compiled. Run it again.")

    session.run_aside(ServePlans())
    unsubscribe = session.topics.subscribe(PLAN_NEWS, tell)
    try:
        for job in jobs:
            session.topics.send(PLAN_ORDERS, job, ranks=(0,))
        yield check
    finally:
        unsubscribe()
        with contextlib.suppress(TpunbError):  # the host is lost, and its compilers with it
            session.topics.send(PLAN_ORDERS, CancelPlans(tuple(job.id for job in jobs)), ranks=(0,))
