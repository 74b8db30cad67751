"""Estimates a call's memory and work on a TPU, from its program just after it was split between the devices.

Up to there all of XLA's compilers do the same. What the TPU's does next is modelled in `hlo/`.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tpunb.model.generations import SliceType
from tpunb.model.hosts import Device
from tpunb.model.stacks import Place
from tpunb.planning.hlo.flops import has_narrow_products, model_flops
from tpunb.planning.hlo.fusion import fuse
from tpunb.planning.hlo.liveness import find_peak, room
from tpunb.planning.hlo.passes import Buffer, Program
from tpunb.planning.hlo.text import Module
from tpunb.planning.hlo.traffic import Reader, name_shape, traffic_of
from tpunb.planning.hlo.work import read_work, touched_bytes
from tpunb.planning.records import Estimate, Held, Memory, Partitioned, Traffic

# The TPU's compiler may recompute what doesn't fit. It also pads, copies between layouts and fetches ahead.
_FEWEST, _LIKELY, _MOST = 0.85, 1.1, 1.5
_COPIED_LOOP_STATE = 0.5  # it may also hold a second copy of what a loop has stacked up
_LISTED = 20


@dataclass(frozen=True)
class Reading:
    memory: Memory
    traffic: Traffic
    estimate: Estimate


def read(
    partitioned: Partitioned, kind: SliceType, devices: Iterable[Device], is_user: Callable[[str], bool]
) -> Reading:
    reader = Reader(partitioned.program, kind, devices, is_user)
    module = reader.module
    program = fuse(module, partitioned.arguments_on_host)
    outputs = [
        room(buffer) for number, buffer in enumerate(program.results) if number not in partitioned.results_on_host
    ]
    donated = _donated(program, module.header, outputs)
    peak = find_peak(program, donated)

    arguments, reused = sum(map(room, program.given)), sum(map(room, donated))
    least = min(peak.nbytes, max(0, peak.least_total - (arguments + sum(outputs) - reused)))
    copied = _COPIED_LOOP_STATE * sum(room(buffer) for buffer in peak.temporaries if buffer.is_loop_state)
    memory = Memory(
        kind.generation.usable_bytes,
        arguments,
        int(_LIKELY * peak.nbytes + copied),
        sum(outputs),
        reused,
        temporaries_range=(int(_FEWEST * least), int(_MOST * peak.nbytes + copied)),
    )
    named = (Held(_argument_name(buffer), name_shape(buffer.shape), room(buffer)) for buffer in program.given)
    estimate = Estimate(
        largest(named),
        _by_line(peak.temporaries, reader),
        read_work(program, reader),
        model_flops(Module(partitioned.whole), len(partitioned.program.mesh.device_ids)),
        touched_bytes(program),
        has_narrow_products(module),
    )
    return Reading(memory, traffic_of(reader), estimate)


def largest(held: Iterable[Held]) -> tuple[Held, ...]:
    return tuple(sorted((one for one in held if one.nbytes), key=lambda one: -one.nbytes)[:_LISTED])


def _argument_name(buffer: Buffer) -> str:
    name = buffer.made_by.attribute("op_name", r'"(?:[^"\\]|\\.)*"') or buffer.made_by.name
    return re.sub(r"\\(.)", r"\1", name.strip('"'))


def _operation(buffer: Buffer) -> str:
    if buffer.is_constant:
        return "arrays that the function closes over"
    return buffer.made_by.op_name or buffer.made_by.opcode


def _by_line(buffers: list[Buffer], reader: Reader) -> tuple[Held, ...]:
    lines: dict[Place | None, list[Buffer]] = {}
    for buffer in filter(room, buffers):
        lines.setdefault(None if buffer.is_constant else reader.source(buffer.made_by), []).append(buffer)
    found = []
    for place, held in lines.items():
        top = max(held, key=room)
        shape = name_shape(top.shape) + (f" and {len(held) - 1} more" if held[1:] else "")
        found.append(Held(str(place or _operation(top)), shape, sum(map(room, held)), place))
    return largest(found)


def _donated(program: Program, header: str, outputs: list[int]) -> list[Buffer]:
    """The donated arguments for which there is an output of the same size."""
    offered = header.partition("entry_computation_layout")[0]
    unclaimed, donated = Counter(outputs), []
    for number in re.findall(r"\(([0-9]+), \{\}", offered):
        buffer = program.given[int(number)]
        if unclaimed[room(buffer)] > 0:
            unclaimed[room(buffer)] -= 1
            donated.append(buffer)
    return donated
