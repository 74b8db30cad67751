"""Remembers how each live executable came to be. A trace names it, and lacks its mesh and its arguments."""

from __future__ import annotations

import copy
import functools
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpunb.backends.jax import compiling
from tpunb.backends.jax.guard import locations
from tpunb.backends.jax.hooks import launching
from tpunb.backends.jax.hooks.compilations import Compilation
from tpunb.backends.jax.hooks.followers import Follower, Stage
from tpunb.backends.jax.profiling.signatures import Signature, signature_of
from tpunb.model.stacks import Place
from tpunb.planning.hlo.text import shape_bytes
from tpunb.planning.records import Compiled
from tpunb.process import hooks
from tpunb.process.background import log_errors
from tpunb.profiling.capture import KnownProgram
from tpunb.profiling.reading.schema import MESSAGES
from tpunb.profiling.trace import Operation, without_number


@dataclass(frozen=True)
class Birth:
    serial: int
    name: str  # as a trace has it, such as `jit_step`
    signature: Signature | None
    tracebacks: list[Any]
    lowering: Any  # which still has the sharding constraints


_births: weakref.WeakKeyDictionary[Any, Birth] = weakref.WeakKeyDictionary()
_lock, _serials = threading.Lock(), itertools.count()
listeners: list[Callable[[Any, Birth], None]] = []  # each is told of every new executable
launch_listeners: list[Callable[[int, str], None]] = []  # each is told the serial and the name of what is launched


def note(compilation: Compilation) -> None:
    """Listens to compilations."""
    computation, executable, _ = compilation
    with log_errors("noting a program for profiles"):
        if not compiling.is_only_looking():
            module = computation.stablehlo()
            name, signature = module.operation.attributes["sym_name"].value, signature_of(executable, sys._getframe())
            birth = Birth(next(_serials), name, signature, locations.table_of(module), _apart(computation, executable))
            with _lock:
                _births[executable] = birth
            for listener in listeners:
                listener(executable, birth)


def _apart(computation: Any, executable: Any) -> Any:
    """A copy that doesn't keep the executable alive."""
    lowering = copy.copy(computation)
    vars(lowering).update({name: None for name, value in vars(computation).items() if value is executable})
    return lowering


@functools.cache
def follow_launches() -> None:
    launching.listen(Stage.OBSERVER, _follow, hooks.JAX_PROFILER)


def _follow(executable: Any, call: Any) -> Follower | None:
    with _lock:
        birth = _births.get(executable)
    return _Launches(birth.serial, birth.name) if birth else None


class _Launches(Follower):
    def __init__(self, serial: int, name: str) -> None:
        self._serial, self._name = serial, name

    def after(self, token: None, outputs: Sequence[Any]) -> None:
        for listener in launch_listeners:
            listener(self._serial, self._name)


def alive() -> dict[Any, Birth]:
    with _lock:
        return dict(_births)


def find_program(
    among: dict[Any, Birth], program: str, operations: Collection[Operation], launched_at: Mapping[int, Place]
) -> KnownProgram | None:
    """A notebook has many functions of one name, and a function has many compilations. This picks the likeliest."""

    def likeness(executable: Any) -> tuple:
        module = executable.xla_executable.hlo_modules()[0]
        # On a CPU, the number in a trace is the module's. On a TPU it is a hash that JAX doesn't show.
        number = MESSAGES["Module"].FromString(module.as_serialized_hlo_module_proto()).id
        shapes = dict(re.findall(r"%?([\w.\-]+) = (.*?) [a-z][\w\-]*\(", module.to_string()))
        found = [(shapes[one.name], one.exchange) for one in operations if one.name in shapes]
        same_size = sum(shape_bytes(shape) == exchange.nbytes for shape, exchange in found if exchange)
        serial = among[executable].serial
        return program.endswith(f"({number})"), len(found), same_size, serial in launched_at, serial

    named = [executable for executable, birth in among.items() if birth.name == without_number(program)]
    if not named:
        return None
    chosen = max(named, key=likeness) if len(named) > 1 else named[0]
    devices = list(chosen._unloaded_executable.device_list)
    mesh = compiling.mesh_of((chosen._in_shardings, chosen._out_shardings), devices)
    birth, communicates = among[chosen], any(one.exchange for one in operations)
    compiled = Compiled(chosen.as_text(), mesh, compiling.original_of(birth.lowering) if communicates else "")
    return KnownProgram(
        compiled, functools.partial(locations.real_lines, birth.tracebacks), launched_at.get(birth.serial)
    )
