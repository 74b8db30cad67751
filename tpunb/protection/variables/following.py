"""Follows a variable into the functions that are computing its next value, and back out of them.

While `state = train(state)` runs, the weights are in the variable that `train` will return, whatever its name. Where
the source doesn't show that one, they are in the parameter that got `state`. Nothing is watched while the code runs.
"""

from __future__ import annotations

import ast
import dis
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tpunb.process import frame_locals
from tpunb.process.references import calls
from tpunb.process.references.statements import Level
from tpunb.protection.variables.homes import ABSENT, Variable


class StandIn(NamedTuple):
    variable: Variable
    depth: int  # of its frame in the stack
    attributes: tuple[str, ...] = ()  # if it is only a part of that variable, as after `return state.params`

    def value(self, read: Callable[[Variable], Any]) -> Any:
        try:
            return functools.reduce(getattr, self.attributes, read(self.variable))
        except Exception:  # a property is the user's code
            return ABSENT


def _running(level: Level) -> calls.RunningCall | None:
    return calls.running_call(level.frame.f_code, level.offset)


def stand_ins(stack: Sequence[Level], start: StandIn, is_used_up: bool = False) -> Iterator[StandIn]:
    """The variables that may hold `start`'s next value, the likeliest first.

    A variable that `is_used_up`, as by a donation, lives on in the function that got it, whatever the line assigns.
    """
    name = start.variable.name
    for depth in range(start.depth, len(stack) - 1):
        if Variable.seen_from(stack[depth].frame, name) != start.variable or not (running := _running(stack[depth])):
            continue
        position, found = running.targets.get(name), []
        if position is not None and running.is_whole_value:
            found.append(_returned(stack, depth + 1, position))
        if position is not None or is_used_up:
            found += [one for one in _parameters(stack, depth, name) if _is_assigned(stack, one)]
        for one in filter(None, found):
            inner = one._replace(attributes=one.attributes + start.attributes)
            yield from stand_ins(stack, inner, is_used_up)
            yield inner


def assigning_level(stack: Sequence[Level], variable: Variable) -> int | None:
    """The depth of the function whose result the variable is waiting for, if there is one."""
    for depth, level in enumerate(stack[:-1]):
        is_own = Variable.seen_from(level.frame, variable.name) == variable
        if is_own and (running := _running(level)) and variable.name in running.targets:
            return depth + 1
    return None


def outermost(stack: Sequence[Level], variable: Variable, read: Callable[[Variable], Any]) -> Variable:
    """The variable of a caller's that this one stands in for, or only gives another name to. Otherwise itself."""
    own_chain = [variable, *(one.variable for one in stand_ins(stack, StandIn(variable, 0)))]
    for depth, level in enumerate(stack[:-1]):
        if not (running := _running(level)):
            continue
        for name in running.targets:
            outer = Variable.seen_from(level.frame, name)
            first = next(stand_ins(stack, StandIn(outer, depth)), None)
            if first and not first.attributes and first.variable in own_chain:
                return outer
        for name in {node.id for node in ast.walk(running.call) if isinstance(node, ast.Name)}:
            outer = Variable.seen_from(level.frame, name)
            for one in _parameters(stack, depth, name):
                if one.variable == variable and not _is_assigned(stack, one) and read(outer) is read(variable):
                    return outermost(stack[: depth + 1], outer, read)
    return variable


def _returned(stack: Sequence[Level], depth: int, position: calls.Position) -> StandIn | None:
    level = stack[depth]
    running = _running(level) if depth + 1 < len(stack) else None
    if running and isinstance(running.statement, ast.Return) and running.is_whole_value:  # as a decorator does
        return _returned(stack, depth + 1, position)
    value, attributes = calls.returned(level.frame.f_code, position), list[str]()
    while isinstance(value, ast.Attribute):
        attributes, value = [value.attr, *attributes], value.value
    if not isinstance(value, ast.Name):
        return None
    return StandIn(Variable.seen_from(level.frame, value.id), depth, tuple(attributes))


def _parameters(stack: Sequence[Level], depth: int, name: str) -> list[StandIn]:
    """Those that the call at this depth has given the variable to."""
    running = _running(stack[depth])
    for inner in range(depth + 1, len(stack)):
        frame = stack[inner].frame
        if running and frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount:  # unlike a decorator's `*args`
            given = running.arguments(frame.f_code, _bound_by_partial(stack[depth].frame, running.call)).items()
            names = [one for one, value in given if isinstance(value, ast.Name) and value.id == name]
            return [StandIn(Variable(frame, one), inner) for one in names]
    return []


def _bound_by_partial(caller: FrameType, call: ast.Call) -> int:
    name = call.func.id if isinstance(call.func, ast.Name) else ""
    function = frame_locals.read(caller).get(name, caller.f_globals.get(name))
    return len(function.args) if isinstance(function, functools.partial) else 0


def _is_assigned(stack: Sequence[Level], parameter: StandIn) -> bool:
    return parameter.variable.name in _assigned_in(stack[parameter.depth].frame.f_code)


@functools.lru_cache(maxsize=64)
def _assigned_in(code: CodeType) -> frozenset[str]:
    names = set[str]()
    for one in dis.get_instructions(code):
        if one.opname.startswith(("STORE_FAST", "STORE_DEREF")):  # from Python 3.13, one may have two names
            both = one.argval if isinstance(one.argval, tuple) else (one.argval,)
            names.update(both[:1] if "LOAD" in one.opname else both)
    return frozenset(names)
