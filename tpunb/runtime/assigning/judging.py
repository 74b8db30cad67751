"""Decides whether the rest of a paused loop will use the values that a cell has assigned."""

from __future__ import annotations

import ast
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tpunb.backends.base import Backend
from tpunb.process.references.graph import Graph
from tpunb.process.references.statements import last_line, reads, writes
from tpunb.runtime.assigning import passing, wording
from tpunb.runtime.assigning.building import Builds, Chain
from tpunb.runtime.assigning.captures import Captures
from tpunb.runtime.assigning.variables import Variable, Variables
from tpunb.runtime.frame_variables import locals_of


class Change(NamedTuple):
    names: list[Variable]  # the one that the cell has assigned, and those that the value was passed from and to
    old: Any
    is_weights: bool
    is_traced: bool


class Verdict(NamedTuple):
    text: str
    is_refusal: bool


class Judge:
    def __init__(
        self,
        backend: Backend,
        variables: Variables,
        captures: Captures,
        changes: Sequence[Change],
        typed: Mapping[str, ast.stmt],
        used: Collection[str],
    ) -> None:
        """`used` are the paths that the cell has read after assigning them."""
        self._backend, self._variables, self._captures, self._changes = backend, variables, captures, changes
        self._stack, self._used = variables.stack, used
        own = [variables.in_cells(path) for path in typed]
        own += [change.names[0] for change in changes]
        own += [one.root for one in own]
        others = [other for one in own for other in passing.other_names(variables, one, variables.read(one))]
        self._renewed = {*own, *others}  # the user has seen to these, even with `tx = tx`
        lines = [self._retype(change.names[0], typed.get(change.names[0].path)) for change in changes]
        self._remedies = wording.Remedies(variables, self._has_arrays, list(dict.fromkeys(lines)))

    def _retype(self, variable: Variable, statement: ast.stmt | None) -> str:
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
            return ast.unparse(statement)
        return f"{variable.path} = {reprlib.repr(self._variables.read(variable))}"

    def _has_arrays(self, value: Any) -> bool:
        return bool(self._backend.arrays.leaves(value, skim=True))

    def verdicts(self) -> list[Verdict]:
        """There are none if all assignments hold for the rest of the run."""
        return [verdict for change in self._changes for verdict in self._judge(change)]

    def _judge(self, change: Change) -> Iterator[Verdict]:
        variable = change.names[0]
        refusal = f"`{variable.path}` is not changed, as the run would not use the new value."
        is_freed = self._variables.read(variable) is None
        if not is_freed and (line := self._overwritten(variable)):
            if variable.path in self._used:  # the cell has only borrowed the name, as for a batch of its own
                yield Verdict(f"The run won't use this `{variable.path}`, as the loop assigns it first {line}.", False)
                return
            advice = "Assign what that is computed from, or use another name for a value of your own."
            yield Verdict(f"{refusal} The loop assigns it first {line}. {advice}", True)
        if not is_freed and (line := self._given_away(change.names)):
            advice = "Assign the variable that has it in the function that is running."
            yield Verdict(f"{refusal} A call has already taken it, and will replace it {line}. {advice}", True)
        builds = Builds(self._variables, self._captures, self._has_arrays, self._renewed - set(change.names))
        chains = builds.in_use(change.names, change.old)
        chains = [one for one in chains if not change.is_weights or self._wraps(one, change.old)]
        injected = list(self._injected(change))
        if stale := [chain for chain in chains if not all(build.runs_again for build in chain)]:
            yield Verdict(
                f"{refusal} {wording.name_build(stale[-1][-1])}. {self._remedies.rebuild(stale, injected)}", True
            )
        elif injected:
            yield Verdict(f"{refusal} The optimizer's state has it too. {self._remedies.to_type(*injected)}", True)
        elif chains:
            what = wording.name_build(chains[-1][-1])
            yield Verdict(f"`{variable.path}` takes full effect only when a line runs again. {what}.", False)
        for name, line in self._compiled(change) if change.is_traced else ():
            remedy = self._remedies.to_type(line) if line else f"In the same cell, compile `{name}` again."
            hatch = f"If `{name}` doesn't depend on it, add `{name} = {name}` instead."
            yield Verdict(f"{refusal} `{name}` was compiled ahead of time. {remedy}\n{hatch}", True)
        if until := self._end_of_effect(change.names):
            yield Verdict(f"`{variable.path}` has the new value only until {until}.", False)

    def _injected(self, change: Change) -> Iterator[str]:
        """Lines that assign the copies of a number which `optax.inject_hyperparams` keeps in an optimizer's state."""
        variable, arrays = change.names[0], self._backend.arrays
        if not isinstance(change.old, float) or self._variables.read(variable) == change.old:
            return
        builds = Builds(self._variables, self._captures, self._has_arrays, ())
        builds.in_use(change.names, change.old)
        for state in dict.fromkeys(one.path for one in builds.reached):
            for path, leaf in arrays.leaves(self._variables.read(self._variables.in_cells(state)), skim=True):
                array = arrays.as_array(leaf) if ".hyperparams[" in path else None
                is_number = array and array.is_whole and not (array.shape or array.is_deleted)
                if is_number and arrays.to_numpy(leaf) == leaf.dtype.type(change.old):
                    yield f"{state}{path} = {variable.path}"

    def _wraps(self, chain: Chain, weights: Any) -> bool:
        """Much is built from weights only for their shapes, such as an optimizer's state."""
        if (made := chain[-1].made) is None:
            return len(chain) == 1
        value = self._variables.read(made)
        return callable(value) or any(one is weights for one in Graph([value], type(weights)).found())

    def _overwritten(self, variable: Variable) -> str | None:
        """The line at which the loop computes it anew, if the loop then computes with it."""
        lines, path = self._variables.next_round(variable), variable.path
        first = next((place for place, one in enumerate(lines) if path in reads(one) | writes(one)), None)
        if first is None or path in reads(lines[first]):
            return None
        if not any(isinstance(one, ast.Assign) and path in reads(one) for one in lines[first + 1 :]):
            return None
        level = next(level for level in reversed(self._stack) if level.loops)
        return wording.line_of(level.frame.f_code.co_filename, lines[first])

    def _given_away(self, names: Sequence[Variable]) -> str | None:
        """The running line, such as `state = epoch(state)`, if the loop inside it has moved on from the value."""
        for depth, level in enumerate(self._stack):
            inner = self._stack[depth + 1 :]
            if not any(one.loops for one in inner) or any(name.home is one.frame for name in names for one in inner):
                continue
            own = {one.path for one in names if self._variables.in_code(depth, one.path) == one}
            for line in level.statements:
                is_running = isinstance(line, ast.Assign) and line.lineno <= level.line <= last_line(line)
                if is_running and own & reads(line) & writes(line):
                    return wording.line_of(level.frame.f_code.co_filename, line)
        return None

    def _compiled(self, change: Change) -> Iterator[tuple[str, str | None]]:
        """The programs in the code's variables that can't be traced again, each with the line that made it."""
        compiler, renewed = self._backend.compiler, [self._variables.read(one) for one in self._renewed]
        renewed += passing.receivers(self._variables, change.names)
        for depth, level in enumerate(self._stack):
            for name in dict.fromkeys((*locals_of(level.frame), *level.frame.f_code.co_names)):
                value = self._variables.read(self._variables.in_code(depth, name))
                if compiler and compiler.is_compiled(value) and not any(value is one for one in renewed):
                    lines = [one for one in level.statements if isinstance(one, ast.Assign) and name in writes(one)]
                    yield name, ast.unparse(lines[0]) if [writes(one) for one in lines] == [{name}] else None

    def _end_of_effect(self, names: Sequence[Variable]) -> str | None:
        """What undoes an assignment once a caller's loop comes round, if anything."""
        is_outermost = True
        for depth, level in enumerate(self._stack):
            own = [one for one in names if self._variables.in_code(depth, one.path) == one]
            if level.loops and any(inner.loops for inner in self._stack[depth + 1 :]):
                for line in level.statements_in(level.loops[0]):
                    if any(one.path in writes(line) - reads(line) for one in own):
                        return f"the loop assigns it again {wording.line_of(level.frame.f_code.co_filename, line)}"
            is_local = all(one.home is level.frame and not one.is_part for one in own)
            if own and is_outermost and is_local and passing.will_run_again(self._stack, depth):
                return f"{level.frame.f_code.co_name}() returns, since its next call doesn't get it from a variable"
            is_outermost &= not own
        return None
