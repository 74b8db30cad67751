"""Follows a value from function to function, along the calls that held code is in."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tpunb.process.references import calls, statements
from tpunb.process.references.statements import Level
from tpunb.runtime.assigning.variables import ABSENT, Variable, Variables, root_of


class Passed(NamedTuple):
    """One argument of a call that is running."""

    depth: int  # of the caller
    argument: ast.expr
    parameter: Variable


def passed_in(stack: Sequence[Level]) -> Iterator[Passed]:
    """The outermost first."""
    for depth, level in enumerate(stack[:-1]):
        running = calls.running_call(level.frame.f_code, level.offset)
        codes = ((inner.frame, inner.frame.f_code) for inner in stack[depth + 1 :])
        callee = next((frame for frame, code in codes if code.co_argcount + code.co_kwonlyargcount), None)  # no wrapper
        if running and callee:
            for name, argument in running.arguments(callee.f_code).items():
                yield Passed(depth, argument, Variable(callee, name))


def other_names(variables: Variables, variable: Variable, old: Any) -> list[Variable]:
    """The variables that the value was passed from and to, as far as they still have it."""
    pairs = [
        (variables.in_code(one.depth, ast.unparse(one.argument)), one.parameter)
        for one in passed_in(variables.stack)
        if statements.is_path(one.argument)
    ]
    given = [(argument, parameter.home_id) for argument, parameter in pairs]
    # After `fit(rate, rate)`, the two parameters are still two things.
    back = [pair[::-1] for pair, key in zip(pairs, given) if given.count(key) == 1]
    found = [variable]
    for known in found:  # which grows
        for here, there in (*pairs, *back):
            if known == here and there not in found and variables.read(there) is old:
                found.append(there)
            elif known.is_part and known.root == here and variables.read(there) is variables.read(here):
                part = Variable(there.home, there.path + known.path.removeprefix(root_of(known.path)))
                found += [part] * (part not in found)
    return found[1:]


def receivers(variables: Variables, names: Sequence[Variable]) -> Iterator[Any]:
    """The functions to which a loop passes one of these variables anew in each round."""
    for depth, level in enumerate(variables.stack):
        paths = {one.path for one in names if variables.in_code(depth, one.path) == one}
        for line in level.statements_in(level.loops[0]) if paths and level.loops else ():
            for call in statements.expressions_in(line):
                if isinstance(call, ast.Call) and statements.is_path(call.func):
                    arguments = (*call.args, *(keyword.value for keyword in call.keywords))
                    function = variables.read(variables.in_code(depth, ast.unparse(call.func)))
                    if function is not ABSENT and not paths.isdisjoint(map(ast.unparse, arguments)):
                        yield function


def will_run_again(stack: Sequence[Level], depth: int) -> bool:
    """Whether one of its callers is in a loop."""
    return any(level.loops for level in stack[:depth])
