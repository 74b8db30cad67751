"""Has plans compiled, here or on a host, and shows their progress."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Iterator, Sequence

from tpunb.arrays.layout import MeshInfo
from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.session.session import Session
from tpunb.model.errors import Interrupted, TpunbError
from tpunb.ops.programs.plans import PLAN_NEWS, PLAN_ORDERS, CancelPlans, ServePlans
from tpunb.planning.compilers import Compilers
from tpunb.planning.meshes import spell
from tpunb.planning.records import CompilerNews, Indivisible, Plan, PlanJob
from tpunb.protocol.notebook import CheckHosts, CheckLease

Batches = Sequence[Sequence[PlanJob]]  # the jobs of a batch share a process
Results = Iterator[tuple[PlanJob, Plan | TpunbError]]
Check = Callable[[], None]  # raises if no more news can come
STOPPED = "Stopped compiling. Nothing else was touched."
_REDRAW_SECONDS = 0.5


def compile_plans(jobs: list[PlanJob], session: Session | None, live: MeshInfo | None = None) -> list[Plan]:
    """Compiles each job in a process of its own. It raises the first error that any of them meets.

    `live` is the mesh from which tpunb has derived the jobs' meshes, if the user gave none.
    """
    plans = {}
    try:
        with compiling([[job] for job in jobs], session, "Planning") as results:
            for job, result in results:
                if isinstance(result, Indivisible):
                    raise TpunbError(f"{result}\n{_other_meshes(job, live)}")
                if isinstance(result, TpunbError):
                    raise result
                plans[job.id] = result
    except KeyboardInterrupt:
        raise Interrupted(STOPPED) from None
    return [plans[job.id] for job in jobs]


def _other_meshes(job: PlanJob, live: MeshInfo | None) -> str:
    """Says where a job's mesh came from, and what to try in its place."""
    if not job.mesh:
        return f"A {job.type.name} has {job.type.devices} devices. Change the array's size, or the cell's mesh."
    origin = f"The mesh for the {job.type.name} is {spell(job.mesh)}."
    if live and live.shape != job.mesh:
        axis = live.axis_names[0]
        verb = "grew" if job.mesh[axis] > live.shape[axis] else "shrank"
        origin = f"To fill a {job.type.name}, tpunb {verb} {axis} from {live.shape[axis]} to {job.mesh[axis]}."
    if len(job.mesh) == 1:
        return f"{origin} Change the array's size, or give --mesh a second axis for the other devices."
    every = spell(dict.fromkeys(job.mesh, -1))
    return f"{origin} Change the array's size, or choose a mesh with --mesh. With --mesh {every}, tpunb tries them all."


@contextlib.contextmanager
def compiling(batches: Batches, session: Session | None, title: str, is_quiet: bool = False) -> Iterator[Results]:
    """Gives the jobs' results as they come, from host 0 if there is a session. Leaving it cancels the rest.

    With `is_quiet`, what the cells print is not shown.
    """
    places = {job.id: (batch, number) for batch in batches for number, job in enumerate(batch)}
    progress, inbox = Progress(title, in_turn=False), queue.SimpleQueue[CompilerNews]()

    def results(check: Check) -> Results:
        printed: set[str] = set()
        while places:
            news = _next_news(inbox, progress, check)
            if news.job_id not in places:  # it belongs to an earlier call, which was interrupted
                continue
            batch, number = places[news.job_id]
            progress.stage(*_describe(batch, number, news.stage))
            if not is_quiet and news.output not in printed:  # each job runs the same cell
                frontend.write("stdout", news.output)
                printed.add(news.output)
            if news.result is not None:
                del places[news.job_id]
                yield batch[number], news.result

    try:
        with _on_host(batches, inbox.put, session) if session else _here(batches, inbox.put) as check:
            yield results(check)
    finally:
        progress.clear()


def _describe(batch: Sequence[PlanJob], number: int, stage: str) -> tuple[str, str]:
    """The row of the progress display that a job belongs to, and what that row says now."""
    job = batch[number]
    row = [other.id for other in batch if other.type == job.type]
    if len(row) > 1 and not (stage == "done" and job.id == row[-1]):
        stage = f"mesh {row.index(job.id) + 1} of {len(row)}, {spell(job.mesh or {})}"
    return f"{job.type.name} ({job.type.topology_name})", stage


def _next_news(inbox: queue.SimpleQueue[CompilerNews], progress: Progress, check: Check) -> CompilerNews:
    while True:
        try:
            return inbox.get(timeout=_REDRAW_SECONDS)
        except queue.Empty:
            progress.draw()
            check()


@contextlib.contextmanager
def _here(batches: Batches, tell: Callable[[CompilerNews], None]) -> Iterator[Check]:
    compilers = Compilers(tell)
    try:
        for batch in batches:
            compilers.submit(*batch)
        yield lambda: None
    finally:
        compilers.cancel(job.id for batch in batches for job in batch)
        compilers.wait()


@contextlib.contextmanager
def _on_host(batches: Batches, tell: Callable[[CompilerNews], None], session: Session) -> Iterator[Check]:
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
        for batch in batches:
            session.topics.send(PLAN_ORDERS, tuple(batch), ranks=(0,))
        yield check
    finally:
        unsubscribe()
        with contextlib.suppress(TpunbError):  # the host is lost, and its compilers with it
            session.topics.send(
                PLAN_ORDERS, CancelPlans(tuple(job.id for batch in batches for job in batch)), ranks=(0,)
            )
