"""Reads from the source what a frame has run so far, and what it has yet to run."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from tpunb.process import frames

Loop = ast.For | ast.AsyncFor | ast.While
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef)


class Level(NamedTuple):
    """A frame, and where it stands or stood. A stack of them has the outermost first."""

    frame: FrameType
    offset: int
    line: int

    @property
    def statements(self) -> list[ast.stmt]:
        """All those of the frame's own code, in the order of the source. There are none if it has no source."""
        code = self.frame.f_code
        return statements_of(code.co_filename, code)

    @property
    def loops(self) -> list[Loop]:
        """Those that it is in, the outermost first."""
        return [one for one in self.statements if isinstance(one, Loop) and one.lineno <= self.line <= last_line(one)]

    @property
    def next_round(self) -> list[ast.stmt]:
        """The statements of the innermost loop, beginning with those that come next."""
        if not (loops := self.loops):
            return []
        is_at_head = self.offset == self.frame.f_lasti and frames.loop_start(self.frame) is not None
        return sorted(self.statements_in(loops[-1]), key=lambda one: one.lineno < self.line and not is_at_head)

    def statements_in(self, loop: Loop) -> list[ast.stmt]:
        return [one for one in self.statements if loop.lineno <= one.lineno <= last_line(loop)]


def stack_at(frame: FrameType | None) -> list[Level]:
    return [Level(one, one.f_lasti, one.f_lineno or 0) for one in frames.walk(frame)][::-1]


def stack_in(entry: TracebackType | None) -> list[Level]:
    stack = []
    while entry:
        stack.append(Level(entry.tb_frame, entry.tb_lasti, entry.tb_lineno or 0))
        entry = entry.tb_next
    return stack


def last_line(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno


def statements_of(filename: str, code: CodeType | None = None) -> list[ast.stmt]:
    """Those of a function, or else of the file's top level. A compound one comes before its parts."""
    scopes = _scopes("".join(linecache.getlines(filename)))
    return scopes.get(None if code is None or code.co_name == "<module>" else (code.co_name, code.co_firstlineno), [])


@functools.lru_cache(maxsize=64)
def _scopes(source: str) -> dict[tuple[str, int] | None, list[ast.stmt]]:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    scopes: dict[tuple[str, int] | None, list[ast.stmt]] = {None: list(_statements_in(module))}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            scopes[node.name, (*node.decorator_list, node)[0].lineno] = list(_statements_in(node))
    return scopes


def _statements_in(outer: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(outer):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (ast.expr, *_SCOPES)):
            yield from _statements_in(child)


def unconditional(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    """Those that are in no branch, other than one that has this line too."""
    branches = [part for one in statements if isinstance(one, ast.If) for part in (one.body, one.orelse) if part]
    branches += [case.body for one in statements for case in getattr(one, "cases", getattr(one, "handlers", ()))]
    spans = [range(part[0].lineno, last_line(part[-1]) + 1) for part in branches]
    barred = {number for span in spans if line not in span for number in span}
    return [one for one in statements if one.lineno not in barred]


def expressions_in(outer: ast.AST) -> Iterator[ast.expr]:
    """Those that it evaluates itself, and not in a statement inside it or in a function that it defines."""
    if isinstance(outer, ast.expr):
        yield outer
    for child in ast.iter_child_nodes(outer.args if isinstance(outer, ast.Lambda) else outer):
        if not isinstance(child, ast.stmt):
            yield from expressions_in(child)


def _paths(outer: ast.AST, context: type[ast.expr_context]) -> set[str]:
    nodes = (node for node in expressions_in(outer) if isinstance(getattr(node, "ctx", None), context))
    return {ast.unparse(node) for node in nodes if is_path(node)}


def is_path(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
        return is_path(node.value)
    return isinstance(node, ast.Name)


def reads(node: ast.AST) -> set[str]:
    """The variables that it reads, and the parts of them, such as `args` and `args.rate`."""
    return _paths(node, ast.Load) | (_paths(node, ast.Store) if isinstance(node, ast.AugAssign) else set())


def writes(node: ast.AST) -> set[str]:
    """The variables and parts that it assigns. Those of a comprehension are its own."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    inner = [part.target for one in expressions_in(node) for part in getattr(one, "generators", ())]
    return _paths(node, ast.Store).difference(*(_paths(target, ast.Store) for target in inner))


def is_read_first(path: str, statements: Iterable[ast.stmt]) -> bool:
    """Whether these statements use the value that a variable has before them."""
    return next((path in reads(one) for one in statements if path in reads(one) | writes(one)), False)
