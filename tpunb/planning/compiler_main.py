"""The main program of a scratch process, which compiles one plan."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Callable
from pathlib import Path

from tpunb.model.errors import RemoteError, TpunbError
from tpunb.planning.calls import parse_cell
from tpunb.planning.hlo.traffic import read_traffic
from tpunb.planning.records import Plan, PlanJob
from tpunb.process.frames import is_user_file
from tpunb.transport.serialization import remember_source, unpack

_CELL = "<plan>"
_HINT = (
    "\nNothing can run on the target's devices. Jitted calls and jax.device_put give abstract results there; make "
    "other arrays with jax.ShapeDtypeStruct or jax.eval_shape."
)


def _plan(job: PlanJob, stage: Callable[[str], None]) -> Plan:
    stage("loading the compiler")
    target = importlib.import_module("tpunb.backends.jax.planning.target").Target(job.type, job.mesh, job.explicit)
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    namespace = vars(module)
    if job.cell is None:
        call = target.open(unpack(job.call, "the call"))
    else:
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


def main() -> None:
    directory = Path(sys.argv[1])
    parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=lambda: os.read(parent, 1) or os._exit(1), daemon=True).start()
    sys.path[:], job = pickle.loads((directory / "job").read_bytes())

    def stage(name: str) -> None:
        (directory / "stage.tmp").write_text(name)
        (directory / "stage.tmp").rename(directory / "stage")

    with (directory / "output").open("w") as output, contextlib.redirect_stdout(output):
        try:
            result: Plan | TpunbError = _plan(job, stage)
        except BaseException as error:
            result = _explain(error, job)
    (directory / "result").write_bytes(pickle.dumps(result))
    os._exit(0)
