"""Keeps the source lines of operations where hosts' programs must not differ in them.

From JAX 0.11, hosts hang if their executables' fingerprints differ. In some versions those cover source locations,
which differ when two hosts reach one program by different lines, or from different directories. There each location in
a program is replaced by its number, which is the same on all hosts, and each host keeps a table of the tracebacks that
the numbers stand for. A Pallas kernel is embedded with its locations, so those are always left out.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tpunb.process.patches import Patches

FILE = "<tpunb location>"
_tables: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # by MLIR module


def are_in_fingerprints() -> bool:
    """Compiles one program as if from two files."""

    def fingerprint(file: str) -> Any:
        negate = jax.jit(eval(compile("lambda x: -x", file, "eval")))
        return negate.lower(np.ones(2, np.float32)).compile().runtime_executable().fingerprint

    return fingerprint("first.py") != fingerprint("second.py")


def make_alike(patches: Patches, in_programs: bool) -> None:
    """Without `in_programs`, this only leaves out the locations inside kernels."""
    from jax._src.interpreters import mlir

    can_number = hasattr(mlir, "_traceback_to_location")
    if in_programs or not can_number:
        jax.config.update("jax_traceback_in_locations_limit", 0)
    if can_number:
        patches.wrap(mlir, "_traceback_to_location", functools.partial(_locate, mlir.ModuleContext))


def _locate(program_type: Any, original: Any, lowering: Any, traceback: Any) -> Any:
    from jax._src.lib.mlir import ir

    if not isinstance(lowering, program_type):
        return ir.Location.unknown()
    if jax.config.jax_traceback_in_locations_limit != 0:  # as it also is for %tpu_comms
        return original(lowering, traceback)
    if jax.config.jax_compilation_cache_dir and jax.config.jax_enable_compilation_cache:
        # Loading an executable puts its locations in another order, and perhaps only one host's cache has it.
        return ir.Location.unknown()
    table = _tables.setdefault(lowering.module, [])
    table.append(traceback)
    return ir.Location.name("operation", childLoc=ir.Location.file(FILE, len(table), 0))


def table_of(module: Any) -> list[Any]:
    """The tracebacks of a program that has been lowered."""
    return _tables.get(module, []) if _tables else []


def real_lines(table: list[Any], stack: Sequence[tuple[str, int]]) -> list[tuple[str, int]]:
    lines = []
    for file, number in stack:
        if file != FILE:
            lines.append((file, number))
        elif 0 < number <= len(table):
            lines += [(frame.file_name, frame.line_num) for frame in table[number - 1].frames]
    return lines
