"""Says why an assignment can't take effect, or only for a while, and what to type."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tpunb.process import frames
from tpunb.process.references.statements import reads, writes
from tpunb.runtime.assigning.building import Build, Chain
from tpunb.runtime.assigning.variables import Variable, Variables

_ANEW = "Stop the run, and start it again with the new value."


def line_of(filename: str, statement: ast.stmt | ast.expr) -> str:
    return f"({frames.place(filename, statement.lineno, '').in_short})"


def name_build(build: Build) -> str:
    where = line_of(build.filename, build.statement)
    return f"`{build.made.path}` was built from it {where}" if build.made else f"The run has already read it {where}"


class Remedies:
    def __init__(self, variables: Variables, has_arrays: Callable[[Any], bool], typed: Sequence[str]) -> None:
        self._variables, self._has_arrays, self._typed = variables, has_arrays, typed

    def rebuild(self, chains: Sequence[Chain], further_lines: Sequence[str]) -> str:
        """It never repeats a line that would start weights afresh."""
        builds = list({id(build): build for chain in chains for build in chain}.values())
        made = [build.made for build in builds]
        if not all(one and self._is_within_reach(one) for one in made):
            return _ANEW
        lines = [self._line_for(build) for build in builds]
        last = made[-1].path if made[-1] else ""
        hatch = f"If `{last}` is to stay as it is, add `{last} = {last}` instead."
        if None in lines:
            return f"In the same cell, assign `{last}` anew, or the part of it that has the value. {hatch}"
        return f"{self.to_type(*map(str, dict.fromkeys(lines)), *further_lines)}\n{hatch}"

    def to_type(self, *lines: str) -> str:
        return f"To change it, run:\n    %tpu {'; '.join([*self._typed, *lines])}"

    def _is_within_reach(self, variable: Variable) -> bool:
        """It is also if a namesake that it was passed to hides it."""
        seen = self._variables.in_cells(variable.path)
        return self._variables.read(seen) is self._variables.read(variable)

    def _line_for(self, build: Build) -> str | None:
        statement, made = build.statement, build.made
        if not (made and build.is_certain and isinstance(statement, ast.Assign | ast.AnnAssign)):
            return None
        value = self._variables.read(made)
        if not self._has_arrays(value):
            return ast.unparse(statement) if len(writes(statement)) == 1 else None
        for name, part in _named_arguments(statement.value, value).items():
            if build.source.path in reads(part) and hasattr(value, name) and not self._has_arrays(getattr(value, name)):
                if dataclasses.is_dataclass(value) and hasattr(value, "replace"):
                    return f"{made.path} = {made.path}.replace({name}={ast.unparse(part)})"
                return f"{made.path}.{name} = {ast.unparse(part)}"
        return None


def _named_arguments(call: ast.expr | None, result: Any) -> dict[str, ast.expr]:
    if not isinstance(call, ast.Call):
        return {}
    named = {one.arg: one.value for one in call.keywords if one.arg}
    if ast.unparse(call.func).endswith(type(result).__name__):
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            named |= dict(zip(list(inspect.signature(type(result).__init__).parameters)[1:], call.args))
    return named
