"""Works out, from a running frame's source, how a trace function can leave the loops that the frame is in.

Python can only jump to a line, and of the places where that line begins it picks the one with the deepest stack. For
a `for`, a `with` or a statement of several lines, that may be the statement's middle. So a jump either goes to a line
that begins only once, or first goes to such a line nearby, where the loop's iterator is dropped.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
from dataclasses import dataclass
from types import CodeType, FrameType

from tpunb.process import frames

Loop = ast.For | ast.While
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class Exit:
    """A way to leave a loop at its head, as `break` would."""

    loop: Loop
    jumps: tuple[int, ...]  # the lines to jump to, in turn; with none, raising `LeaveStatement` skips nothing

    def is_at_head(self, frame: FrameType) -> bool:
        if self.loop.lineno == self.loop.body[0].lineno:
            return frame.f_lineno == self.loop.lineno and frames.loop_start(frame) is not None
        return self.loop.lineno <= frame.f_lineno < _first_line(self.loop.body[0])

    def is_behind(self, frame: FrameType) -> bool:
        return not self.loop.lineno <= frame.f_lineno <= (self.loop.body[-1].end_lineno or 0)


@dataclass(frozen=True)
class _Level:
    """One of the nested statements that a frame is in."""

    block: list[ast.stmt]
    statement: ast.stmt

    @property
    def following(self) -> ast.stmt | None:
        return next(iter(self.block[self.block.index(self.statement) + 1 :]), None)


def exits(frame: FrameType) -> list[Exit]:
    """The ways out of those loops whose bodies the frame is in. A loop with no safe way out is left out."""
    levels, found = _levels(frame), []
    for depth, (outer, inner) in enumerate(itertools.pairwise(levels), 1):
        if isinstance(loop := outer.statement, Loop) and inner.block is loop.body:
            jumps = _jumps_past(frame, levels[:depth])
            found += [] if jumps is None else [Exit(loop, jumps)]
    return found


def loop_variables(frame: FrameType) -> tuple[str, ...] | None:
    """The names in the heads of the loops whose bodies the frame is in. It is None if there is no such loop."""
    return _loop_variables(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _loop_variables(code: CodeType, _filename: str, offset: int) -> tuple[str, ...] | None:
    pairs = itertools.pairwise(_levels_at(code, offset))
    loops = [loop for outer, inner in pairs if isinstance(loop := outer.statement, Loop) and inner.block is loop.body]
    nodes = (node for loop in loops for node in ast.walk(loop.target if isinstance(loop, ast.For) else loop.test))
    return tuple(node.id for node in nodes if isinstance(node, ast.Name)) if loops else None


def next_statement_line(frame: FrameType) -> int | None:
    """The line of the first statement after all the loops that the frame is in, or after its own statement."""
    levels = _levels(frame)
    depth = next((n for n, level in enumerate(levels, 1) if isinstance(level.statement, Loop)), len(levels))
    return next((_first_line(level.following) for level in reversed(levels[:depth]) if level.following), None)


def _jumps_past(frame: FrameType, levels: list[_Level]) -> tuple[int, ...] | None:
    """How to get past the innermost of `levels`, and past every loop that ends with it."""
    for outer, inner in itertools.pairwise(levels):
        if isinstance(outer.statement, ast.Try | ast.TryStar) and inner.block is not outer.statement.body:
            return None  # a `finally` block is compiled more than once, and a handler has an exception to put away
    while levels and not _has_more(frame, levels):
        levels = levels[:-1]
        if levels and not isinstance(levels[-1].statement, Loop | ast.If):
            return None  # the end of a `with` or a `try` has work to do
    if levels:
        return _jumps_to_following(frame.f_code, levels)
    return () if _can_unwind(frame) else None


def _has_more(frame: FrameType, levels: list[_Level]) -> bool:
    """Whether the frame has a statement after the innermost level. Each of a cell's statements has its own frame."""
    is_cells = len(levels) == 1 and frame.f_code.co_name == "<module>" and frames.catches_leaving(frame.f_back)
    return levels[-1].following is not None and not is_cells


def _can_unwind(frame: FrameType) -> bool:
    """Whether the callers of a frame that has nothing left to do have nothing left either."""
    caller = frame.f_back
    if frames.catches_leaving(caller):
        return True
    if caller is None or frame.f_code.co_flags & _SUSPENDS or not frames.is_user_file(caller.f_code.co_filename):
        return False
    levels = _levels(caller)
    if not levels or not isinstance(last := levels[-1].statement, ast.Expr) or not isinstance(last.value, ast.Call):
        return False
    _, end_line, _, end_column = _position(caller.f_code, caller.f_lasti)
    is_whole_statement = (end_line, end_column) == (last.value.end_lineno, last.value.end_col_offset)
    return is_whole_statement and _jumps_past(caller, levels) == ()


def _jumps_to_following(code: CodeType, levels: list[_Level]) -> tuple[int, ...] | None:
    starts = [line for line, _ in itertools.groupby(line for _, _, line in code.co_lines() if line is not None)]

    def entry(statement: ast.stmt | None) -> int | None:
        lines = range(_first_line(statement), (statement.end_lineno or 0) + 1) if statement else ()
        return next((line for line in starts if line in lines), None)

    if (target := entry(levels[-1].following)) is None:
        return None
    nearby = [target, *map(entry, levels[-1].block)]
    for level in reversed(levels[:-1]):
        if not isinstance(level.statement, ast.If | ast.While | ast.Try):  # only these keep nothing on the stack
            break
        nearby += map(entry, level.block)
    else:
        if code.co_name != "<module>" and not code.co_flags & _SUSPENDS:
            nearby.append(code.co_firstlineno)
    stop = next((line for line in nearby if line and starts.count(line) == 1), None)
    return None if stop is None else tuple(dict.fromkeys((stop, target)))


def _levels(frame: FrameType) -> list[_Level]:
    """The statements of the frame's own function that hold its current instruction, the outermost first."""
    return _levels_at(frame.f_code, frame.f_lasti)


def _levels_at(code: CodeType, offset: int) -> list[_Level]:
    line, _, column, _ = _position(code, offset)
    here, tree = (line or 0, column or 0), _source_of(code)
    levels: list[_Level] = []
    blocks, scope = [tree.body] if tree else [], "<module>"
    while level := next((_Level(block, one) for block in blocks for one in block if _holds(one, here)), None):
        blocks = _blocks(level.statement)
        if isinstance(level.statement, _SCOPES) and any(_holds(one, here) for one in level.statement.body):
            levels, scope = [], level.statement.name
        else:
            levels.append(level)
    return levels if scope == code.co_name else []  # a lambda's or a comprehension's frame has no statements


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [getattr(part, name, []) for part in parts for name in ("body", "orelse", "finalbody")]


def _source_of(code: CodeType) -> ast.Module | None:
    """The code's file, parsed. It is None if the file is gone, or has been edited so that the code's names moved."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    written = {(node.id, node.lineno, node.col_offset) for node in ast.walk(tree) if isinstance(node, ast.Name)}
    compiled = {
        (one.argval, one.positions.lineno, one.positions.col_offset)
        for one in dis.get_instructions(code)
        if one.opname in ("LOAD_NAME", "LOAD_GLOBAL") and one.positions and "__" not in one.argval
    }
    return tree if compiled <= written else None


def _position(code: CodeType, offset: int) -> tuple[int | None, int | None, int | None, int | None]:
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def _holds(statement: ast.stmt, position: tuple[int, int]) -> bool:
    end = statement.end_lineno or 0, statement.end_col_offset or 0
    return (statement.lineno, statement.col_offset) <= position < end


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
