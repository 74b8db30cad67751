"""Remembers how each live executable came to be. A trace names it, and lacks its mesh and its arguments."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tpunb.backends.jax import compiling
from tpunb.backends.jax.guard import locations
from tpunb.backends.jax.hooks.compilations import Compilation
from tpunb.backends.jax.profiling.signatures import Signature, signature_of
from tpunb.planning.hlo.text import shape_bytes
from tpunb.planning.records import Compiled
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


_births: weakref.WeakKeyDictionary[Any, Birth] = weakref.WeakKeyDictionary()
_lock, _serials = threading.Lock(), itertools.count()
listeners: list[Callable[[Any, Birth], None]] = []  # each is told of every new executable


def note(compilation: Compilation) -> None:
    """Listens to compilations."""
    computation, executable, _ = compilation
    with log_errors("noting a program for profiles"):
        if not compiling.is_only_looking():
            module = computation.stablehlo()
            name, signature = module.operation.attributes["sym_name"].value, signature_of(executable, sys._getframe())
            birth = Birth(next(_serials), name, signature, locations.table_of(module))
            with _lock:
                _births[executable] = birth
            for listener in listeners:
                listener(executable, birth)


def alive() -> dict[Any, Birth]:
    with _lock:
        return dict(_births)


def find_program(among: dict[Any, Birth], program: str, operations: Collection[Operation]) -> KnownProgram | None:
    """A notebook has many functions of one name, and a function has many compilations. This picks the likeliest."""

    def likeness(executable: Any) -> tuple:
        module = executable.xla_executable.hlo_modules()[0]
        # On a CPU, the number in a trace is the module's. On a TPU it is a hash that JAX doesn't show.
        number = MESSAGES["Module"].FromString(module.as_serialized_hlo_module_proto()).id
        shapes = dict(re.findall(r"%?([\w.\-]+) = (.*?) [a-z][\w\-]*\(", module.to_string()))
        found = [(shapes[one.name], one.exchange) for one in operations if one.name in shapes]
        same_size = sum(shape_bytes(shape) == exchange.nbytes for shape, exchange in found if exchange)
        return program.endswith(f"({number})"), len(found), same_size, among[executable].serial

    named = [executable for executable, birth in among.items() if birth.name == without_number(program)]
    if not named:
        return None
    chosen = max(named, key=likeness) if len(named) > 1 else named[0]
    devices = list(chosen._unloaded_executable.device_list)
    mesh = compiling.mesh_of((chosen._in_shardings, chosen._out_shardings), devices)
    lines = functools.partial(locations.real_lines, among[chosen].tracebacks)
    return KnownProgram(Compiled(chosen.as_text(), mesh), lines)
