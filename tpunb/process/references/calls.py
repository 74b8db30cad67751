"""Reads from the source what a frame's present call was given, and what becomes of its result."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

Position = tuple[int, ...]  # in nested tuples


class RunningCall(NamedTuple):
    call: ast.Call
    statement: ast.stmt  # the innermost one around it

    @property
    def targets(self) -> dict[str, Position]:
        """The variables that the statement assigns, each with its place in the value."""
        statement, found = self.statement, {}
        single = [statement.target] if isinstance(statement, ast.AnnAssign) else []
        waiting: list[tuple[ast.expr, Position]] = [(one, ()) for one in getattr(statement, "targets", single)]
        for target, position in waiting:  # which grows
            if isinstance(target, ast.Name):
                found[target.id] = position
            elif isinstance(target, ast.Tuple | ast.List):
                waiting += [(part, (*position, index)) for index, part in enumerate(_before_star(target.elts))]
        return found

    @property
    def is_whole_value(self) -> bool:
        """Whether the statement takes the call's result as it is."""
        return getattr(self.statement, "value", None) is self.call

    def arguments(self, callee: CodeType, bound: int = 0) -> dict[str, ast.expr]:
        """The code for each of the callee's parameters. A partial in between has `bound` the first of them."""
        names = callee.co_varnames[: callee.co_argcount]
        positional = zip(names[bound + (names[:1] in (("self",), ("cls",))) :], _before_star(self.call.args))
        keywords = callee.co_varnames[: callee.co_argcount + callee.co_kwonlyargcount]
        return dict(positional) | {one.arg: one.value for one in self.call.keywords if one.arg in keywords}


def _before_star(parts: list[ast.expr]) -> Iterator[ast.expr]:
    return itertools.takewhile(lambda part: not isinstance(part, ast.Starred), parts)


def running_call(code: CodeType, offset: int) -> RunningCall | None:
    """The call that a frame of `code` is making when its `f_lasti` is `offset`, if the source shows one."""
    _, line, _, column = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    return _calls_by_end(_source_of(code)).get((line, column))


def returned(code: CodeType, position: Position) -> ast.expr | None:
    """What the function returns at that position, if all its `return` statements agree."""
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        return None
    found = {}
    for value in _returns(_source_of(code)).get((code.co_name, code.co_firstlineno), ()):
        for index in position:
            if not isinstance(value, ast.Tuple | ast.List) or index >= len(list(_before_star(value.elts))):
                return None
            value = value.elts[index]
        found[ast.dump(value)] = value
    return next(iter(found.values())) if len(found) == 1 else None


def _source_of(code: CodeType) -> str:
    return "".join(linecache.getlines(code.co_filename))


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=32)
def _calls_by_end(source: str) -> dict[tuple[int | None, int | None], RunningCall]:
    found = {}
    for statement in ast.walk(_parse(source)):  # which comes to the inner ones later
        if isinstance(statement, ast.stmt):
            for node in _inside(statement, ast.stmt):
                if isinstance(node, ast.Call):
                    found[node.end_lineno, node.end_col_offset] = RunningCall(node, statement)
    return found


@functools.lru_cache(maxsize=32)
def _returns(source: str) -> dict[tuple[str, int], list[ast.expr]]:
    """What each function returns, by its name and first line."""
    found = {}
    for function in ast.walk(_parse(source)):
        if isinstance(function, ast.FunctionDef):
            nodes = _inside(function, (ast.FunctionDef, ast.AsyncFunctionDef))
            values = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
            found[function.name, min([function.lineno, *(one.lineno for one in function.decorator_list)])] = values
    return found


def _inside(outer: ast.AST, barred: type | tuple[type, ...]) -> list[ast.AST]:
    nodes = [outer]
    for node in nodes:  # which grows
        nodes += (child for child in ast.iter_child_nodes(node) if not isinstance(child, barred))
    return nodes
