"""Reads the compiled programs that a trace carries. A CPU's events have only a name, and the rest is in these."""

from __future__ import annotations

from typing import Any

from tpunb.profiling.reading.operations import exchange_of
from tpunb.profiling.reading.schema import MESSAGES, text
from tpunb.profiling.trace import Line, Operation


def read_operations(program: str, data: bytes) -> dict[str, Operation]:
    module = MESSAGES["Hlo"].FromString(data).module
    computations = {computation.id: computation.instructions for computation in module.computations}
    operations = {}
    for instructions in computations.values():
        stacks: dict[int, tuple[Line, ...]] = {}
        for instruction in instructions:
            name, category = text(instruction.name), text(instruction.opcode)
            parts = [instruction]
            if category == "fusion":
                inner = [one for callee in instruction.callees for one in computations[callee]]
                products = [one for one in inner if one.opcode in (b"dot", b"convolution")]
                kind = products[0].opcode if products else instruction.fusion_kind.removeprefix(b"k").lower()
                category, parts = f"{text(kind)} fusion", [*products, instruction, *reversed(inner)]
            stack = next(filter(None, (_stack(module.frames, part.origin) for part in parts)), ())
            exchange = exchange_of(name, category)
            if exchange and not stack:  # one that `out_shardings` asked for gets the line that made its operand
                stack = next(filter(None, map(stacks.get, instruction.operands)), ())
            stacks[instruction.id] = stack
            operations[name] = Operation(program, name, category, stack, exchange=exchange)
    return operations


def _stack(index: Any, origin: Any) -> tuple[Line, ...]:
    """The index counts from 1, and has each frame after its parent."""
    if not origin.frame:
        return ((text(origin.file), origin.line),) if origin.file else ()
    lines, number = [], origin.frame
    while 0 < number <= len(index.frames):
        frame = index.frames[number - 1]
        location = index.locations[frame.location - 1]
        lines.append((text(index.files[location.file - 1]), location.line))
        number = min(frame.parent, number - 1)
    return tuple(lines)
