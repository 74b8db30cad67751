"""The main program of a compiler process, which compiles one plan. `compilers.py` starts it."""

from __future__ import annotations

import ast
import contextlib
import os
import socket
import sys
import traceback
import types
from collections.abc import Callable

from tpunb.model.errors import RemoteError, TpunbError
from tpunb.planning.calls import parse_cell
from tpunb.planning.hlo.traffic import read_traffic
from tpunb.planning.records import CompilerNews, Plan, PlanJob
from tpunb.process.background import start_thread
from tpunb.process.frames import is_user_file
from tpunb.transport.link import Link
from tpunb.transport.serialization import remember_source, unpack

_CELL = "<plan>"
_HINT = (
    "\nNothing can run on the target's devices. Jitted calls and jax.device_put give abstract results there; make "
    "other arrays with jax.ShapeDtypeStruct or jax.eval_shape."
)


def _plan(job: PlanJob, stage: Callable[[str], None]) -> Plan:
    stage("loading the compiler")
    target = job.target.load()(job.type, job.mesh, job.explicit)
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
    compiled, memory = target.compile(*call, list(namespace.values()), stage)
    traffic = read_traffic(compiled, job.type, target.devices, is_user_file) if compiled.hlo else None
    return Plan(job.type, compiled.mesh, memory, traffic, target.compiler)


def _explain(error: BaseException, job: PlanJob) -> TpunbError:
    if isinstance(error, TpunbError):
        return error
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    text = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()[-6000:]
    ran = any(sign in text for sign in ("compile-only", "CompileOnly", "ShapeDtypeStruct", "non-addressable"))
    return RemoteError(f"Planning for {job.type.name} failed:\n{text}{_HINT if ran and job.cell else ''}")


def _end_with_parent(parent: Link) -> None:
    """The parent sends nothing after the job, so this read returns only when the parent is gone."""
    try:
        parent.read_some()
    finally:
        os._exit(1)


def main() -> None:
    parent = Link(socket.socket(fileno=int(sys.argv[1])))
    parent.sock.set_inheritable(False)
    sys.path[:] = parent.receive()
    job: PlanJob = parent.receive()
    start_thread("parent", _end_with_parent, parent)
    # What the cell prints goes to a file of its own, apart from the compiler's log, and survives a crash there.
    with open(sys.argv[2], "w", buffering=1, encoding="utf-8") as output, contextlib.redirect_stdout(output):
        try:
            result: Plan | TpunbError = _plan(job, lambda stage: parent.send(CompilerNews(job.id, stage)))
        except BaseException as error:
            result = _explain(error, job)
    parent.send(CompilerNews(job.id, "done", result=result))
    os._exit(0)
