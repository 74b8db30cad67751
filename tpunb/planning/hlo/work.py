"""Adds up what each pass of a program would take at the chip's published speeds."""

from __future__ import annotations

import contextlib
from collections import defaultdict

import numpy as np

from tpunb.planning import costs
from tpunb.planning.hlo.flops import PRODUCTS, declared_cost, padded_flops
from tpunb.planning.hlo.flow import Scope
from tpunb.planning.hlo.passes import Buffer, Pass, Program
from tpunb.planning.hlo.traffic import Reader, is_collective
from tpunb.planning.records import Collective, Work

_SLOW_LINKS = 2  # the one all-reduce that has been measured took this many times its estimate


def read_work(program: Program, reader: Reader) -> Work:
    total: defaultdict[str, float] = defaultdict(float)
    computing: dict[Pass, float] = {}  # the seconds of the passes behind which a collective can hide
    collectives: dict[Pass, Collective] = {}
    for step in program.passes:
        if step.bodies:
            slowest = max((read_work(body, reader) for body in step.bodies), key=lambda work: sum(work))
            for name, seconds in slowest._asdict().items():
                total[name] += step.repeats * seconds
        elif is_collective(step.instruction):
            with contextlib.suppress(ValueError, LookupError):  # the plan lists it as unread
                collectives[step] = reader.read(Scope(step.computation or reader.module.entry), step.instruction)
        else:
            name, seconds = _limit(step, reader)
            total[name] += seconds
            if name != "memory":
                computing[step] = seconds
    beside = _seconds_beside(program.passes, computing, list(collectives))
    for name, slowness in (("exposed", 1), ("exposed_if_slow", _SLOW_LINKS)):
        total[name] += _exposed(list(collectives.values()), beside, sum(computing.values()), slowness)
    return Work(**total)


def touched_bytes(program: Program) -> int:
    """The bytes of HBM that a program reads and writes, if it takes its lightest branches."""
    return sum(
        step.repeats * min(map(touched_bytes, step.bodies)) if step.bodies else _touched(step)
        for step in program.passes
    )


def _touched(step: Pass) -> int:
    if declared := declared_cost(step.instruction):
        return declared.nbytes
    return sum(nbytes for side in (step.reads, step.writes) for one, nbytes in side.items() if not one.is_on_host)


def _limit(step: Pass, reader: Reader) -> tuple[str, float]:
    """The field of `Work` for what limits a pass, and the pass's time."""
    kind, instruction = reader.kind, step.instruction
    name, flops = "memory", 0.0
    if instruction.opcode in PRODUCTS and step.computation:
        with contextlib.suppress(ValueError, LookupError):  # the plan lists it as unread
            name, flops = "products", padded_flops(step.computation, instruction, kind.generation.matrix_unit)
    elif declared := declared_cost(instruction):
        name, flops = "kernels", declared.flops
    computing, moving = costs.compute_seconds(kind, flops), costs.memory_seconds(kind, _touched(step))
    return (name, computing) if computing > moving else ("memory", moving)


def _seconds_beside(passes: list[Pass], computing: dict[Pass, float], collectives: list[Pass]) -> list[float]:
    """For each collective, the time of the computing that neither it waits for nor waits for it."""
    bits = {step: 1 << number for number, step in enumerate(computing)}
    tied = dict.fromkeys(collectives, 0)  # the bits of the passes that come before each, or after it
    for is_forward in (True, False):
        behind: dict[Buffer, int] = {}
        for step in passes if is_forward else reversed(passes):
            sources, targets = (step.reads, step.writes) if is_forward else (step.writes, step.reads)
            reached = bits.get(step, 0)
            for buffer in sources:
                reached |= behind.get(buffer, 0)
            for buffer in targets:
                behind[buffer] = behind.get(buffer, 0) | reached
            if step in tied:
                tied[step] |= reached
    seconds = np.array(list(computing.values()))

    def is_tied(mask: int) -> np.ndarray:
        packed = np.frombuffer(mask.to_bytes(len(bits) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=len(bits), bitorder="little").astype(bool)

    return [float(seconds[~is_tied(mask)].sum()) for mask in tied.values()]


def _exposed(collectives: list[Collective], beside: list[float], computing: float, slowness: float) -> float:
    """The time of the collectives that computing can't hide. Those over the same axes can't overlap each other."""
    alone = sum(max(0, slowness * (one.seconds or 0) - cover) for one, cover in zip(collectives, beside))
    busiest = max((costs.total_seconds(ops) or 0 for ops in costs.by_axes(collectives).values()), default=0)
    return max(alone, slowness * busiest - computing)
