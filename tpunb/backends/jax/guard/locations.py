"""Keeps the source lines of operations where hosts' programs must not differ in them.

From JAX 0.11, hosts hang if their executables differ only in source locations, as they do when two hosts reach one
program by different lines or from different directories. So each location in a program is replaced by its number, which
is the same on all hosts, and each host keeps a table of the tracebacks that the numbers stand for.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from tpunb.process.patches import Patches
from tpunb.profiling.trace import Line

FILE = "<tpunb location>"
_tables: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # by a lowering's MLIR context


def number_locations(patches: Patches) -> None:
    from jax._src.interpreters import mlir

    jax.config.update("jax_traceback_in_locations_limit", 0)  # first, since hosts need this even without the table
    if hasattr(mlir, "_traceback_to_location"):
        patches.wrap(mlir, "_traceback_to_location", _locate)


def _locate(original: Any, lowering: Any, traceback: Any) -> Any:
    from jax._src.lib.mlir import ir

    if jax.config.jax_traceback_in_locations_limit != 0:  # someone wants real locations, as %tpu_comms does
        return original(lowering, traceback)
    table = _tables.setdefault(ir.Context.current, [])
    table.append(traceback)
    return ir.Location.name("operation", childLoc=ir.Location.file(FILE, len(table), 0))


def table_of(module: Any) -> list[Any]:
    """The tracebacks of a program that has been lowered."""
    return _tables.get(module.context, []) if _tables else []


def real_lines(table: list[Any], stack: Sequence[Line]) -> list[Line]:
    lines = []
    for file, number in stack:
        if file != FILE:
            lines.append((file, number))
        elif 0 < number <= len(table):
            lines += [(frame.file_name, frame.line_num) for frame in table[number - 1].frames]
    return lines
