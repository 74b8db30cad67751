"""Describes a host's variables after a failed request, so that those that differ can be found and repaired."""

from __future__ import annotations

import ast
import builtins
import linecache
import re
from collections.abc import Collection, Iterable
from typing import Any

from tpunb.guard.marks import Marker
from tpunb.guard.origins import number_for
from tpunb.process import frames
from tpunb.process.background import log_errors
from tpunb.protocol.torn import Assignment, Variable
from tpunb.runtime.context import Runtime
from tpunb.runtime.shell import HostShell

_LONGEST_LINE = 200


def describe_variables(runtime: Runtime, shell: HostShell, request_id: str, code: str) -> list[Variable]:
    """The variables that hold arrays across hosts. It reads no device."""
    mentioned, marker, variables = set(re.findall(r"\w+", code)), Marker(), []
    for name, value in list(runtime.namespace.items()):
        if shell.user_ns_hidden.get(name) is value:  # IPython's own, such as `exit`, which leads to all the others
            continue
        with log_errors("looking for arrays in a variable"):  # the user's objects can raise when they are looked at
            for group, arrays in runtime.origins(value, quickly=True).items():
                is_new = any(maker.request_id == request_id for maker, _ in arrays.values())
                mark = marker.mark(name, group, *arrays.values())
                variables.append(Variable(mark, number_for(list(arrays)), is_new or name in mentioned))
    return variables


def find_assignments(namespace: dict[str, Any], names: Collection[str], cells: Iterable[str]) -> list[Assignment]:
    """The statements of `cells` that gave these variables a new value, and could run again. The newest is first."""
    found = []
    for file in cells:
        try:
            statements = ast.parse("".join(linecache.getlines(file))).body
        except SyntaxError:
            continue
        for statement in reversed(statements):
            if not isinstance(statement, ast.Assign):
                continue
            used = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            assigned = frozenset(node.id for node in used if isinstance(node.ctx, ast.Store))
            read = frozenset(node.id for node in used if isinstance(node.ctx, ast.Load)) - _bound_inside(
                statement.value
            )
            code = ast.unparse(statement)
            can_run = all(name in namespace or hasattr(builtins, name) for name in read)
            if not assigned.isdisjoint(names) and assigned.isdisjoint(read) and can_run and len(code) <= _LONGEST_LINE:
                found.append(Assignment(code, frames.describe_line(file, statement.lineno), assigned, read))
    return found


def _bound_inside(expression: ast.expr) -> set[str]:
    """The names that an expression's own lambdas and comprehensions define."""
    nodes = list(ast.walk(expression))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}
