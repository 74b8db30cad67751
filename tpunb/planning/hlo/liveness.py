"""Works out a program's temporaries from how long each of its buffers must live."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tpunb.planning.hlo.passes import Buffer, Pass, Program


@dataclass(frozen=True)
class Peak:
    temporaries: list[Buffer]  # those that are alive when they take the most room
    least_total: int  # of all buffers, if temporaries also use the room of outputs that are not yet written

    @property
    def nbytes(self) -> int:
        return sum(map(room, self.temporaries))


@dataclass(eq=False)
class _Life:
    """The time during which one place in memory is in use, perhaps by several buffers that overwrite each other."""

    buffer: Buffer
    start: int
    end: int
    is_temporary: bool


def room(buffer: Buffer) -> int:
    return 0 if buffer.is_on_host else buffer.nbytes


def find_peak(program: Program, donated: Collection[Buffer]) -> Peak:
    """`donated` are the given buffers whose room the program's results take."""
    passes = _schedule(program)
    end = len(passes)
    last_use = {buffer: time for time, step in enumerate(passes) for buffer in step.reads}
    constants = [buffer for buffer in last_use if buffer.is_constant]
    last_use |= dict.fromkeys([*program.results, *constants, *set(program.given).difference(donated)], end)
    results = set(program.results)
    lives = {buffer: _Life(buffer, 0, last_use.get(buffer, 0), is_temporary=False) for buffer in program.given}
    inner: dict[int, Peak] = {}
    for time, step in enumerate(passes):
        dying = [buffer for buffer in step.reads if last_use[buffer] == time]
        dying.sort(key=lambda buffer: lives[buffer].is_temporary)  # a donated buffer is the first to be overwritten
        overwritten = set()
        for buffer in step.writes:
            if old := _overwritten(step, buffer, dying):
                dying.remove(old)
                overwritten.add(old)
            start = 0 if buffer.is_constant else time
            life = lives[buffer] = lives[old] if old else _Life(buffer, start, time, is_temporary=True)
            life.buffer, life.end = buffer, last_use.get(buffer, time)
            life.is_temporary &= buffer not in results
        if step.bodies:
            inner[time] = _peak_inside(step, overwritten)

    distinct = list(dict.fromkeys(lives.values()))
    vacated = [lives[buffer] for buffer in donated if lives[buffer].end < end]
    moved_in = {lives[buffer] for buffer in results}.difference(lives[buffer] for buffer in program.given)
    temporaries = [life for life in distinct if life.is_temporary]
    temporaries += _waiting_for_room([life for life in distinct if life in moved_in], vacated)
    worst = int(_in_use(temporaries, inner, end).argmax())
    alive = [life.buffer for life in temporaries if life.start <= worst <= life.end]
    return Peak(alive + (inner[worst].temporaries if worst in inner else []), int(_in_use(distinct, inner, end).max()))


def _peak_inside(step: Pass, overwritten: set[Buffer]) -> Peak:
    """A loop's body takes the room of its state, and a branch that of the operands which the results overwrite."""
    is_loop = step.instruction.opcode == "while"
    peaks = (find_peak(body, [one for one in body.given if is_loop or one in overwritten]) for body in step.bodies)
    return max(peaks, key=lambda peak: peak.nbytes)


def _waiting_for_room(results: list[_Life], vacated: list[_Life]) -> list[_Life]:
    """A result that is written while its donated room is still being read must wait elsewhere, as in `x = x @ x`."""
    free_after: defaultdict[int, list[int]] = defaultdict(list)
    for life in sorted(vacated, key=lambda life: -life.end):
        free_after[room(life.buffer)].append(life.end)
    waiting = []
    for life in sorted(results, key=lambda life: life.start):
        if (ends := free_after[room(life.buffer)]) and (end := ends.pop()) >= life.start:
            waiting.append(_Life(life.buffer, life.start, end, is_temporary=True))
    return waiting


def _overwritten(step: Pass, buffer: Buffer, dying: list[Buffer]) -> Buffer | None:
    if step.is_elementwise:
        in_order = (old for old in dying if old not in step.reordered)
        return next((old for old in in_order if step.reads[old] == room(old) == buffer.nbytes), None)
    if step.instruction.opcode == "conditional":
        return next((old for old in dying if room(old) == buffer.nbytes), None)
    return old if (old := step.replaces.get(buffer)) in dying else None


def _in_use(lives: list[_Life], inner: dict[int, Peak], end: int) -> np.ndarray:
    """The bytes that are in use during each pass."""
    changes = np.zeros(end + 2)
    for life in lives:
        changes[life.start] += room(life.buffer)
        changes[life.end + 1] -= room(life.buffer)
    used = changes.cumsum()
    for time, peak in inner.items():
        used[time] += peak.nbytes
    return used


def _schedule(program: Program) -> list[Pass]:
    """The passes in the program's order, except that one that frees memory runs as soon as it can."""
    unread: defaultdict[Buffer, dict[Pass, None]] = defaultdict(dict)  # the passes that have yet to read each buffer
    for step in program.passes:
        for buffer in step.reads:
            unread[buffer][step] = None
    written, results = set(program.given), set(program.results)
    permanent = written | results

    def frees_memory(step: Pass) -> bool:
        if step.bodies or not written.issuperset(step.reads):
            return False
        freed = sum(room(buffer) for buffer in step.reads if len(unread[buffer]) == 1 and buffer not in permanent)
        return freed > 0 and freed >= sum(room(buffer) for buffer in step.writes if buffer not in results)

    order: dict[Pass, None] = {}
    for due in program.passes:
        candidates = [due]
        while candidates:
            step = candidates.pop()
            if step in order or not (step is due or frees_memory(step)):
                continue
            order[step] = None
            written.update(step.writes)
            for buffer in step.reads:
                del unread[buffer][step]
                candidates += unread[buffer] if len(unread[buffer]) == 1 else ()
            candidates += (reader for buffer in step.writes for reader in unread[buffer])
    return list(order)
