"""Describes an operation from what a trace says about it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tpunb.planning.hlo.groups import groups_of
from tpunb.planning.hlo.text import Instruction, parse_instruction, shape_bytes
from tpunb.planning.hlo.traffic import COLLECTIVE_KINDS, result_shape
from tpunb.profiling.trace import Exchange, Line, Operation

_COLLECTIVE = re.compile(rf"all-reduce-scatter|{COLLECTIVE_KINDS}|async-collective")
# A category that says only how an operation is run. Its name then says whether it is a collective.
_WRAPPERS = ("async-start", "async-done", "async-update", "call", "call-start", "call-done", "custom fusion")
_JAX_NAMES = {"psum": "all-reduce", "pmax": "all-reduce", "pmin": "all-reduce", "ppermute": "collective-permute"}
_MOST_DEVICES = 1 << 16


def tpu_operation(program: str, name: str, hlo: str, stats: Mapping[str, Any]) -> Operation:
    """`hlo` is the whole instruction as text, and `name` may be empty."""
    name = name or hlo.partition(" = ")[0].lstrip("%")
    category = str(stats.get("hlo_category") or category_by_name(name))
    return Operation(
        program,
        name,
        category,
        _stack(str(stats.get("source", "")), str(stats.get("source_stack", ""))),
        float(stats.get("flops") or stats.get("model_flops") or 0),
        float(stats.get("bytes_accessed") or 0),
        exchange_of(name, category, hlo),
    )


def category_by_name(name: str) -> str:
    """A guess for a trace that has no categories. Most names are an opcode and a number."""
    stem = name.partition(".")[0].removesuffix("_invariant")
    return "fusion" if stem.endswith("fusion") else _JAX_NAMES.get(stem, stem.replace("_", "-"))


def _stack(source: str, stack: str) -> tuple[Line, ...]:
    innermost = [(file, int(line)) for file, line in re.findall(r"^(.+):([0-9]{1,9})$", source)]
    lines = [(file, int(line)) for file, line in re.findall(r"^(.+?):([0-9]{1,9})(?::-?[0-9]+)?$", stack, re.MULTILINE)]
    if lines[:1] != innermost:  # versions of XLA differ in which end they write first
        lines.reverse()
    return tuple(lines or innermost)


def exchange_of(name: str, category: str, hlo: str = "") -> Exchange | None:
    """Gives None for an operation that has no part in a collective."""
    if found := _COLLECTIVE.search(name if category in _WRAPPERS else category):
        kind = {"all-reduce-scatter": "reduce-scatter", "async-collective": "collective"}.get(found[0], found[0])
    elif category.removeprefix("host ").startswith(("send", "recv")) and ("host" not in category or "megascale" in hlo):
        kind = category.removeprefix("host ")[:4]
    else:
        return None
    instruction = parse_instruction(hlo)
    ending = re.search(r"-(start|done)\b", f"{category} {name}")
    phase = ending[1] if ending else ""
    if phase == "done":
        operands = instruction.operands if instruction and instruction.opcode.endswith("-done") else []
        name, instruction = operands[0] if operands else name.replace("-done", "-start"), None
    name = name.removesuffix(".call-start")  # which wraps an operation of that name on a SparseCore
    return Exchange(kind, name, phase, *(_size(instruction) if instruction else ()))


def _size(instruction: Instruction) -> tuple[int | None, int | None]:
    """The bytes of a collective's result, and the number of devices in a group."""
    nbytes = None
    try:
        nbytes = shape_bytes(result_shape(instruction))
        is_everyone = instruction.attribute("replica_groups", r"\{\}")
        return nbytes, None if is_everyone else len(groups_of(instruction, _MOST_DEVICES)[0])
    except (ValueError, LookupError):  # a wrapper names no groups, and a long instruction may have been cut short
        return nbytes, None
