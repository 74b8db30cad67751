"""Finds what held code has already built from a variable, and goes on using."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from tpunb.process import frames
from tpunb.process.references import calls, statements
from tpunb.process.references.graph import Graph
from tpunb.process.references.statements import Level, last_line, reads, writes
from tpunb.runtime.assigning import passing
from tpunb.runtime.assigning.captures import Captures, globals_read_by
from tpunb.runtime.assigning.variables import ABSENT, Variable, Variables, part_of, root_of


class Build(NamedTuple):
    """A line that has made one variable from another."""

    made: Variable | None  # None for what no variable has, such as the iterator of a `for` loop
    statement: ast.stmt
    filename: str
    source: Variable
    runs_again: bool
    is_certain: bool = True  # so that a cell can repeat it, unlike one of several branches


Chain = tuple[Build, ...]  # the builds that lead from the assigned variable to another


class Builds:
    """Reads the lines that have run, outermost frame first, and notes each variable that the value has gone into."""

    def __init__(
        self, variables: Variables, captures: Captures, has_arrays: Callable[[Any], bool], renewed: Collection[Variable]
    ) -> None:
        self._variables, self._captures, self._has_arrays, self._renewed = variables, captures, has_arrays, renewed
        self._stack = variables.stack
        self._chains: dict[Variable, Chain] = {}
        self._assigned: Collection[Variable] = ()
        self._old: Any = None
        self._receivers: list[Any] = []

    def in_use(self, assigned: Sequence[Variable], old: Any) -> list[Chain]:
        """`assigned` are the names of one value, beginning with the one that cells see."""
        self._assigned, self._chains = assigned, dict.fromkeys(assigned, ())
        self._old, self._receivers = old, list(passing.receivers(self._variables, assigned))
        found = list(self._in_constructor(assigned[0]))
        passed = list(passing.passed_in(self._stack))
        for depth, level in enumerate(self._stack):
            if level.frame.f_globals is self._variables.namespace and depth == 0:
                self._read_earlier_cells(level)
            self._read(depth, level)
            found += self._in_progress(depth, level)
            for one in passed:
                if one.depth == depth:
                    self._pass_on(one, level)
        return found + [chain for variable, chain in self._chains.items() if chain and self._is_used(variable)]

    @property
    def reached(self) -> list[Variable]:
        """All that the value has gone into, as `in_use` has found."""
        return [variable for variable, chain in self._chains.items() if chain]

    def _in_constructor(self, part: Variable) -> Iterator[Chain]:
        """The functions that an object's `__init__` has made from this attribute, such as `self.tx` from `self.lr`."""
        owner, _, attribute = part.path.rpartition(".")
        init = type(self._variables.read(Variable(part.home, owner))).__init__ if owner else None
        if type(init) is not FunctionType or not frames.is_user_file(filename := init.__code__.co_filename):
            return
        lines, own = statements.statements_of(filename, init.__code__), f"{init.__code__.co_varnames[0]}."
        lines = [pair for line in lines for pair in _in_pairs(line) or [line]]
        values = [line.value for line in lines if isinstance(line, ast.Assign) and own + attribute in writes(line)]
        sources = {own + attribute, *(value.id for value in values if isinstance(value, ast.Name))}
        for line in lines:
            for path in writes(line) - sources if reads(line) & sources else ():
                sources.add(path)
                made = Variable(part.home, f"{owner}.{path.removeprefix(own)}")
                if path.startswith(own) and made not in self._renewed and _has_functions(self._variables.read(made)):
                    yield (Build(made, line, filename, part, runs_again=False, is_certain=False),)

    def _in_progress(self, depth: int, level: Level) -> Iterator[Chain]:
        """What a running loop iterates over, and the object whose method is running, can't be exchanged any more."""
        filename, again = level.frame.f_code.co_filename, passing.will_run_again(self._stack, depth)
        for loop in level.loops:
            if isinstance(loop, ast.For) and (source := self._source_in(loop.iter, depth)):
                yield (*self._chains[source], Build(None, loop, filename, source, again or loop is not level.loops[0]))
        running = calls.running_call(level.frame.f_code, level.offset) if depth + 1 < len(self._stack) else None
        if running and isinstance(method := running.call.func, ast.Attribute):
            owner = self._variables.in_code(depth, ast.unparse(method.value))
            if owner in self._chains:
                yield self._chains[owner] or (
                    Build(None, running.statement, filename, owner, again or bool(level.loops)),
                )
        if running and not frames.is_user_file(self._stack[depth + 1].frame.f_code.co_filename):
            followed = [one.argument for one in passing.passed_in(self._stack)]
            for argument in (*running.call.args, *(keyword.value for keyword in running.call.keywords)):
                if argument not in followed and (source := self._source_in(argument, depth)):  # as into `**options`
                    yield (*self._chains[source], Build(None, running.statement, filename, source, again))

    def _read_earlier_cells(self, level: Level) -> None:
        for filename in list(linecache.cache):
            if re.fullmatch(r"<cell [\d.]+>", filename) and filename != level.frame.f_code.co_filename:
                earlier = statements.statements_of(filename)
                for statement in statements.unconditional(earlier, line=0):
                    self._note(statement, filename, lambda path: Variable(self._variables.namespace, path), False, True)

    def _read(self, depth: int, level: Level) -> None:
        loops, is_innermost = level.loops, not any(inner.loops for inner in self._stack[depth + 1 :])
        end = loops[-1].lineno if loops and is_innermost else level.line
        certain = statements.unconditional(level.statements, level.line)
        for statement in level.statements:
            if last_line(statement) < end:
                again = bool(loops and statement.lineno > loops[0].lineno) or passing.will_run_again(self._stack, depth)
                filename = level.frame.f_code.co_filename
                self._note(statement, filename, self._meaning(depth), again, statement in certain)

    def _meaning(self, depth: int) -> Callable[[str], Variable]:
        return lambda path: self._variables.in_code(depth, path)

    def _note(
        self, statement: ast.stmt, filename: str, meaning: Callable[[str], Variable], again: bool, is_certain: bool
    ) -> None:
        if pairs := _in_pairs(statement):
            for pair in pairs:
                self._note(pair, filename, meaning, again, is_certain)
            return
        made = [meaning(path) for path in sorted(writes(statement))]
        source = self._source(statement, meaning)
        if source in self._assigned and not again and self._is_step(statement, meaning):
            return
        if source and isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            owner = meaning(root_of(ast.unparse(call.func)))  # as in `model.compile(Adam(rate))`
            made = [owner] if owner != source.root and self._has_arrays(self._variables.read(owner)) else []
        elif not isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr):
            source = source if isinstance(statement, ast.FunctionDef) else None  # which may have it as a default
        for variable in made:
            if variable in self._assigned or variable.root in self._renewed or variable in self._renewed:
                continue
            if source:
                build = Build(variable, statement, filename, source, again, is_certain)
                self._chains[variable] = (*self._chains[source], build)
            elif is_certain:
                self._chains.pop(variable, None)

    def _is_step(self, statement: ast.stmt, meaning: Callable[[str], Variable]) -> bool:
        """Whether it makes a function to which the loop passes the value, or has that make a first step."""
        paths = writes(statement)
        call = getattr(statement, "value", None)
        if isinstance(call, ast.Call) and statements.is_path(call.func) and paths & reads(call):
            paths.add(ast.unparse(call.func))
        return any(self._variables.read(meaning(path)) is one for path in paths for one in self._receivers)

    def _is_as_before(self, part: Variable) -> bool:
        """Whether it is a part that the assigned value shares with the old one, as after `dataclasses.replace`."""
        if part.root not in self._assigned:
            return False
        old, new = part_of(self._old, part.path), self._variables.read(part)
        return old is not ABSENT and (old is new or (type(old) is type(new) in (int, float, str) and old == new))

    def _source_in(self, node: ast.AST, depth: int) -> Variable | None:
        return self._source(node, self._meaning(depth))

    def _source(self, node: ast.AST, meaning: Callable[[str], Variable]) -> Variable | None:
        """What it reads of the value. That may be in a function that it calls, but not in a piece of text."""
        parts = list(statements.expressions_in(node))
        in_text = {id(one) for part in parts if isinstance(part, ast.JoinedStr) for one in ast.walk(part)}
        paths = [part for part in parts if statements.is_path(part) and id(part) not in in_text]
        same = [one for one in paths if not isinstance(one, ast.Name) and self._is_as_before(meaning(ast.unparse(one)))]
        paths = [part for part in paths if not any(part in ast.walk(one) for one in same)]
        read = [meaning(ast.unparse(part)) for part in paths if isinstance(getattr(part, "ctx", None), ast.Load)]
        for call in parts:
            if isinstance(call, ast.Call) and statements.is_path(call.func):
                read += self._read_inside(self._variables.read(meaning(ast.unparse(call.func))), read)
        return max((one for one in read if one in self._chains), key=lambda one: len(self._chains[one]), default=None)

    def _read_inside(self, function: Any, given: Sequence[Variable]) -> Iterator[Variable]:
        if type(function) is not FunctionType or not frames.is_user_file((code := function.__code__).co_filename):
            return
        reached = [*given, *(Variable(function.__globals__, name) for name in globals_read_by(code))]
        words = {*code.co_names, *(one for one in code.co_consts if isinstance(one, str))}
        for variable in list(self._chains):
            if variable.root in reached and (not variable.is_part or re.findall(r"\w+", variable.path)[-1] in words):
                yield variable

    def _pass_on(self, passed: passing.Passed, level: Level) -> None:
        parameter, source = passed.parameter, self._source_in(passed.argument, passed.depth)
        if source is None or parameter in self._assigned or parameter in self._renewed:
            return
        self._chains[parameter] = self._chains[source]
        if not (statements.is_path(passed.argument) and self._chains[source]):
            line = ast.Assign([ast.Name(parameter.path, ast.Store())], passed.argument, lineno=passed.argument.lineno)
            again = passing.will_run_again(self._stack, passed.depth + 1)
            self._chains[parameter] += (Build(parameter, line, level.frame.f_code.co_filename, source, again),)

    def _is_used(self, variable: Variable) -> bool:
        """What a loop assigns itself is its state, for which the value was only a start, unless functions are in it."""
        value = self._variables.read(variable)
        if value is ABSENT:
            return False
        is_used = self._captures.is_read_by_function(variable)
        for depth, level in enumerate(self._stack):
            if self._variables.in_code(depth, variable.path) != variable:
                continue
            lines = level.statements_in(level.loops[0]) if level.loops else []
            if any(variable.path in writes(one) for one in lines) and not _has_functions(value):
                return False
            uses = [one for one in lines if variable.path in reads(one)]
            if any(self._only_tells(one, variable) for one in uses):
                uses = [one for one in uses if not (self._only_tells(one, variable) or _only_checks(one, variable))]
            is_used |= bool(uses)
        return is_used

    def _only_tells(self, statement: ast.stmt, variable: Variable) -> bool:
        """Whether it only calls a method of something like a logger, as `writer.add_scalar(...)` does."""
        call = statement.value if isinstance(statement, ast.Expr) else None
        is_own_method = isinstance(call, ast.Call) and ast.unparse(call.func).startswith(f"{variable.path}.")
        return is_own_method and not self._has_arrays(self._variables.read(variable))


def _only_checks(statement: ast.stmt, variable: Variable) -> bool:
    """Whether it only asks if there is such a thing, as `if writer is not None` does."""
    if not isinstance(statement, ast.If):
        return False
    tests = statement.test.values if isinstance(statement.test, ast.BoolOp) else [statement.test]
    asking = [ast.unparse(test) for test in tests if variable.path in reads(test)]
    return all(test.removesuffix(" is not None") == variable.path for test in asking)


def _in_pairs(statement: ast.stmt) -> list[ast.stmt]:
    """`a = x` and `b = y` for `a, b = x, y`."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return [ast.Assign([one], value, lineno=statement.lineno) for one, value in zip(targets, values)]
    return []


def _has_functions(value: Any) -> bool:
    return callable(value) or bool(Graph([value], FunctionType, barred=("jax", "jaxlib", "tpunb")).found())
