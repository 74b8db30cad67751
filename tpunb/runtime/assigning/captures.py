"""Which variables a function may have read while it was traced, so that a compiled program has their old values."""

from __future__ import annotations

import dis
import functools
import gc
from types import CodeType, FunctionType
from typing import Any

from tpunb.process.references.statements import reads
from tpunb.runtime.assigning.variables import Variable, Variables


@functools.lru_cache(maxsize=1024)
def globals_read_by(code: CodeType) -> frozenset[str]:
    """Without those that only the functions inside it read."""
    return frozenset(one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL")


class Captures:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._running = {level.frame.f_code for level in variables.stack}
        self._read: dict[int, set[str]] = {}  # by the id of the globals

    def may_have(self, variable: Variable) -> bool:
        """A part of an object can be reached in any way, so it is enough that the held code uses the object."""
        return self.is_read_by_function(variable) or (variable.is_part and self._is_used(variable.root))

    def _is_used(self, variable: Variable) -> bool:
        stack = enumerate(self._variables.stack)
        own = [level for depth, level in stack if self._variables.in_code(depth, variable.path) == variable]
        return any(variable.path in reads(one) for level in own for one in level.statements)

    def is_read_by_function(self, variable: Variable) -> bool:
        """Whether one reads it as a global or from around itself, other than those that are held."""
        home, name = variable.home, variable.root.path
        if not isinstance(home, dict):
            return name in home.f_code.co_cellvars + home.f_code.co_freevars
        if id(home) not in self._read:
            self._read[id(home)] = self._read_among(home)
        return name in self._read[id(home)]

    def _read_among(self, home: dict[str, Any]) -> set[str]:
        functions = [one for one in gc.get_referrers(home) if type(one) is FunctionType and one.__globals__ is home]
        codes = list({function.__code__ for function in functions})
        for code in codes:  # which grows
            codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
        return set().union(*(globals_read_by(code) for code in codes if code not in self._running))
