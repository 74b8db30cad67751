"""The main program of a compiler process, which compiles plans one after another. `compilers.py` starts it."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import socket
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import replace

from tpunb.model.errors import RemoteError, TpunbError
from tpunb.model.stacks import Place
from tpunb.model.units import format_bytes
from tpunb.planning import estimates
from tpunb.planning.calls import parse_cell
from tpunb.planning.hlo.traffic import read_traffic
from tpunb.planning.records import CompilerNews, Estimate, Held, Indivisible, Plan, PlanJob
from tpunb.process.background import start_thread
from tpunb.process.frames import is_user_file
from tpunb.transport.link import Link
from tpunb.transport.serialization import remember_source, unpack

_CELL = "<plan>"
_WORTH_A_NOTE = 1 << 20
_INDIVISIBLE = re.compile(r"(?=.*(?:shard|mesh|partition)).*(?:divisible|evenly divide)", re.IGNORECASE | re.DOTALL)
_SIGNS_OF_RUNNING = ("compile-only", "CompileOnly", "ShapeDtypeStruct", "non-addressable")
_HINT = (
    "\nNothing can run on the target's devices. Jitted calls and jax.device_put give abstract results there; make "
    "other arrays with jax.ShapeDtypeStruct or jax.eval_shape. Make small real ones, such as keys and masks, before "
    "jax.set_mesh."
)


def _plan(job: PlanJob, stage: Callable[[str], None]) -> Plan:
    stage("loading the compiler")
    target = job.target.load()(job.type, job.mesh, job.explicit, job.is_candidate)
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    namespace = vars(module)
    if job.call:
        call = target.open(unpack(job.call, "the call"))
    else:
        assert job.cell and job.variables
        stage("running the cell")
        variables = unpack(job.variables, "the notebook's variables")
        namespace |= variables if isinstance(variables, dict) else variables.open()
        namespace |= {"mesh": target.mesh} if job.mesh else {}
        remember_source(_CELL, job.cell.splitlines(keepends=True))
        body, parts = parse_cell(job.cell, _CELL)
        exec(compile(body, _CELL, "exec"), namespace)
        call = eval(compile(ast.Expression(parts), _CELL, "eval"), namespace)
    made = target.compile(*call, list(namespace.values()), stage)
    memory, traffic, notes = made.memory, None, made.notes
    estimate = Estimate(estimates.largest(made.arguments))
    if made.partitioned:
        stage("estimating")
        try:
            reading = estimates.read(made.partitioned, job.type, target.devices, is_user_file)
        except (AssertionError, LookupError, ValueError) as error:
            where = traceback.extract_tb(error.__traceback__)[-1].name
            problem = f"tpunb could not read the partitioned program ({error!r} in {where})."
            if memory is None:
                raise TpunbError(f"{problem} Please report that. With libtpu, a plan doesn't need to.") from None
            notes = (*notes, f"There is no likely time, as {problem}")
        else:
            estimate = reading.estimate
            if memory is None:
                memory, traffic = reading.memory, reading.traffic
    if made.compiled:
        traffic = read_traffic(made.compiled, job.type, target.devices, is_user_file)
    plan = Plan(job.type, made.mesh, memory, traffic, target.compiler, target.made_by, estimate, notes)
    return _with_unused(plan, made.unused) if made.unused else plan


def _with_unused(plan: Plan, unused: Held) -> Plan:
    note = (
        f"The call doesn't read {format_bytes(unused.nbytes)} per device of its arguments. They are counted, as they "
        "lie on the devices all the same."
    )
    return replace(
        plan,
        memory=replace(plan.memory, arguments=plan.memory.arguments + unused.nbytes),
        estimate=replace(plan.estimate, arguments=estimates.largest([*plan.estimate.arguments, unused])),
        notes=(*plan.notes, note) if unused.nbytes >= _WORTH_A_NOTE else plan.notes,
    )


def _explain(error: BaseException, job: PlanJob) -> TpunbError:
    if isinstance(error, TpunbError):
        return error
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    text = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()[-6000:]
    if _INDIVISIBLE.match(traceback.format_exception_only(error)[0]):
        places = [f"See {Place(one.filename, one.lineno or 0, '', one.line or '')}" for one in frames[-1:]]
        return Indivisible("\n".join([f"An array can't be split evenly: {str(error)[:1000]}", *places]))
    ran = any(sign in str(error) for sign in _SIGNS_OF_RUNNING)
    return RemoteError(f"Planning for {job.type.name} failed:\n{text}{_HINT if ran and job.cell else ''}")


def _end_with_parent(parent: Link) -> None:
    """The parent sends nothing after the jobs, so this read returns only when the parent is gone."""
    try:
        parent.read_some()
    finally:
        os._exit(1)


def main() -> None:
    parent = Link(socket.socket(fileno=int(sys.argv[1])))
    parent.sock.set_inheritable(False)
    sys.path[:] = parent.receive()
    jobs: list[PlanJob] = parent.receive()
    start_thread("parent", _end_with_parent, parent)
    for job in jobs:
        _answer(job, parent, os.path.join(sys.argv[2], job.id))
    os._exit(0)


def _answer(job: PlanJob, parent: Link, output_file: str) -> None:
    # What the cell prints goes to a file of its own, apart from the compiler's log, and survives a crash there.
    with open(output_file, "w", buffering=1, encoding="utf-8") as output, contextlib.redirect_stdout(output):
        try:
            result: Plan | TpunbError = _plan(job, lambda stage: parent.send(CompilerNews(job.id, stage)))
        except BaseException as error:
            result = _explain(error, job)
    parent.send(CompilerNews(job.id, "done", result=result))
