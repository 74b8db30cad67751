"""Follows a value from function to function, along the calls that held code is in."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tpunb.process.references import calls, statements
from tpunb.process.references.statements import Level
from tpunb.runtime.assigning.variables import Variable, Variables, root_of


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
    found = [variable]
    for known in found:  # which grows
        for here, there in (*pairs, *(pair[::-1] for pair in pairs)):
            if known == here and there not in found and variables.read(there) is old:
                found.append(there)
            elif known.is_part and known.root == here and variables.read(there) is variables.read(here):
                part = Variable(there.home, there.path + known.path.removeprefix(root_of(known.path)))
                found += [part] * (part not in found)
    return found[1:]


def will_run_again(stack: Sequence[Level], depth: int) -> bool:
    """Whether one of its callers is in a loop."""
    return any(level.loops for level in stack[:depth])
