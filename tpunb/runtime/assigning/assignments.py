"""What one request assigns to the variables of the code that it has held."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from tpunb.backends.base import Backend
from tpunb.model.errors import TpunbError
from tpunb.process.background import log_errors
from tpunb.process.references import statements
from tpunb.process.references.statements import Level, reads, writes
from tpunb.runtime.assigning import in_place, passing
from tpunb.runtime.assigning.captures import Captures
from tpunb.runtime.assigning.judging import Change, Judge, Verdict
from tpunb.runtime.assigning.variables import ABSENT, Variable, Variables, root_of
from tpunb.runtime.frame_variables import Shown
from tpunb.runtime.weights.finding import LatestStep


class Assignments:
    """It is a `StepObserver` of that request. Only in a pause does it refuse anything.

    A variable is also assigned under the names that it was passed by, and what may have been traced with it is traced
    again. The weights need no tracing, and nor does anything else that each round of the loop hands to the next.
    """

    def __init__(
        self,
        backend: Backend,
        namespace: dict[str, Any],
        stack: Sequence[Level],
        shown: Shown | None,
        step: LatestStep,
        tally: Callable[[str], Iterable[str]] | None = None,
    ) -> None:
        """`tally` gives what all ranks have given it, if all of them run the request."""
        self._tally, self._may_assign, self._earlier_error = tally, False, sys.exception()
        self._backend, self._step, self._shown = backend, step, shown
        self._is_paused = shown is not None and shown.is_paused
        self._variables = Variables(stack, namespace, shown)
        self._captures = Captures(self._variables)
        uses_cells, homes = any(level.frame.f_globals is namespace for level in stack), shown.homes if shown else {}
        names = [name for name in namespace if (self._is_paused if name in homes else uses_cells)]
        self._seen = {name: namespace[name] for name in names}  # what each path meant when it was last looked at
        self._typed: dict[str, ast.stmt] = {}  # the cell's last statement that assigns each path
        self._used: set[str] = set()  # the paths that the cell has read since it last assigned them
        self._changes: dict[Variable, Change] = {}
        self.has_traced_again = False

    def before_statement(self, code: CodeType) -> None:
        """A statement finds the earlier ones in effect, as it may call the step or compile it."""
        with log_errors("passing on an assignment"):
            self._carry_out()
            lines = {line for _, _, line in code.co_lines()}
            cell = statements.statements_of(code.co_filename)
            self._may_assign = self._may_assign or any(writes(one) or in_place.changed_by(one) for one in cell)
            for statement in cell:
                if statement.lineno in lines:
                    self._watch(statement)

    def _watch(self, statement: ast.stmt) -> None:
        paths = writes(statement)
        self._typed |= dict.fromkeys(paths, statement)
        self._used = (self._used | reads(statement)) - paths
        for owner in in_place.changed_by(statement):
            value = self._variables.read(self._variables.in_cells(owner))
            if self._is_paused or isinstance(value, dict):  # or each call of a logger beside a run might compile it
                paths.update(in_place.settings_in(owner, value))
        for path in sorted(paths):
            if path not in self._seen and root_of(path) in self._seen:
                self._seen[path] = self._variables.read(self._variables.in_cells(path))

    def at_boundary(self, preempted: bool) -> None:
        pass

    def at_request_end(self) -> None:
        verdicts: list[Verdict] = []
        with log_errors("judging an assignment"):
            self._carry_out()
            self._trace_again(map(self._captures.may_have, self._assigned_by_functions()))
            if self._changes and self._is_paused and any(level.loops for level in self._variables.stack):
                changes = list(self._changes.values())
                judge = Judge(self._backend, self._variables, self._captures, changes, self._typed, self._used)
                verdicts = judge.verdicts()
        if refusal := self._agree(next((verdict.text for verdict in verdicts if verdict.is_refusal), "")):
            for change in self._changes.values():  # all of them, as one may have been accepted for another's sake
                self._put(change.names, change.old)
            self._trace_again(change.is_traced for change in self._changes.values())
            raise TpunbError(refusal)
        for verdict in verdicts:
            print(verdict.text, file=sys.stderr)

    def _agree(self, refusal: str) -> str:
        """One rank's refusal holds for all. It may be the only one that has built something from the variable."""
        if self._tally and self._is_paused and self._may_assign and sys.exception() is self._earlier_error:
            return max(self._tally(refusal))
        return refusal

    def _carry_out(self) -> None:
        traced = []
        for path in list(self._seen):
            variable, old = self._variables.in_cells(path), self._seen[path]
            self._seen[path] = new = self._variables.read(variable)
            if new is old or new is ABSENT or old is ABSENT:
                continue
            others = passing.other_names(self._variables, variable, old) if self._is_paused else []
            names = [variable, *self._put(others, new)]
            if not variable.is_part:
                self._variables.put(variable, new)
            is_weights = self._is_weights(variable, old)
            if self._is_carried(variable) or self._is_outer_state(names, old) or (is_weights and variable.is_part):
                continue
            is_traced = not is_weights and any(map(self._captures.may_have, names))
            self._changes.setdefault(variable, Change(names, old, is_weights, is_traced))
            traced.append(is_traced)
        self._trace_again(traced)

    def _put(self, names: Sequence[Variable], value: Any) -> list[Variable]:
        """Returns those that have taken the value."""
        done = []
        for variable in names:
            with contextlib.suppress(AttributeError, TypeError):  # it is a part of something that is frozen
                self._variables.put(variable, value)
                done.append(variable)
                if variable.path in self._seen and self._variables.is_visible(variable):
                    self._seen[variable.path] = value
        return done

    def _assigned_by_functions(self) -> Iterator[Variable]:
        """A script's function that a cell calls assigns the script's globals directly."""
        if self._shown is None:
            return
        for name, home in self._shown.homes.items():
            old = self._shown.values[name]
            is_assigned = isinstance(home, dict) and home.get(name) is not old is self._variables.namespace.get(name)
            if is_assigned and not self._is_weights(variable := self._variables.in_cells(name), old):
                yield variable

    def _trace_again(self, are_traced: Iterable[bool]) -> None:
        if self._backend.trace_cache and any(are_traced):
            self._backend.trace_cache.clear_caches()
            self.has_traced_again = True

    def _is_weights(self, variable: Variable, old: Any) -> bool:
        if not (arrays := self._backend.arrays.leaves(old, skim=True)):
            return False
        if variable.is_part:
            arrays += self._backend.arrays.leaves(self._variables.read(variable.root), skim=True)
        newest = {id(ref()) for ref in self._step.outputs}
        is_known = any(name == variable.root.path for _, name in self._step.known)
        return is_known or any(id(leaf) in newest for _, leaf in arrays)

    def _is_outer_state(self, names: Sequence[Variable], old: Any) -> bool:
        """Whether it has arrays that an outer loop steps on, which is now held in another, such as an evaluation."""
        return bool(self._backend.arrays.leaves(old, skim=True)) and any(
            variable.path in reads(line) & writes(line) and not line.lineno <= level.line <= statements.last_line(line)
            for depth, level in enumerate(self._variables.stack)
            for variable in names
            if level.loops and self._variables.in_code(depth, variable.path) == variable
            for line in level.statements_in(level.loops[0])
        )

    def _is_carried(self, variable: Variable) -> bool:
        lines = self._variables.next_round(variable)
        return statements.is_read_first(variable.path, lines) and any(variable.path in writes(one) for one in lines)
