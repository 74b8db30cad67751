"""A variable of held code, or a part of one, whichever namesake the cells are seeing."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tpunb.process.references.statements import Level, unconditional, writes
from tpunb.runtime.frame_variables import Home, Shown, locals_of, write

ABSENT: Any = object()


def root_of(path: str) -> str:
    return re.split(r"[.\[]", path, maxsplit=1)[0]


def part_of(root: Any, path: str) -> Any:
    try:
        return eval(path, {root_of(path): root})
    except Exception:  # there is no such part, or it is a property that fails
        return ABSENT


@dataclass(frozen=True)
class Variable:
    home: Home = field(compare=False)
    path: str  # such as `rate`, `args.rate` or `config['rate']`
    home_id: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "home_id", id(self.home))

    @property
    def root(self) -> Variable:
        return Variable(self.home, root_of(self.path))

    @property
    def is_part(self) -> bool:
        return not self.path.isidentifier()


class Variables:
    """Those of one stack, as they are while a request runs among them."""

    def __init__(self, stack: Sequence[Level], namespace: dict[str, Any], shown: Shown | None) -> None:
        self.stack, self.namespace, self._shown = stack, namespace, shown

    def in_code(self, depth: int, path: str) -> Variable:
        """What a path means in the code of the frame at this depth."""
        name, frame = root_of(path), self.stack[depth].frame
        code = frame.f_code
        if name in code.co_freevars:
            makers = (level.frame for level in reversed(self.stack[:depth]) if name in level.frame.f_code.co_cellvars)
            return Variable(next(makers, frame), path)
        is_local = code.co_name != "<module>" and name in code.co_varnames + code.co_cellvars
        return Variable(frame if is_local else frame.f_globals, path)

    def in_cells(self, path: str) -> Variable:
        """What a path means to cells."""
        home = self._shown.homes.get(root_of(path), self.namespace) if self._shown else self.namespace
        depth = next((depth for depth, level in enumerate(self.stack) if level.frame is home), None)
        return Variable(home, path) if depth is None else self.in_code(depth, path)

    def next_round(self, variable: Variable) -> list[ast.stmt]:
        """What the innermost loop runs from here on, if that has the variable. Rare assignments are left out."""
        depth = max((depth for depth, level in enumerate(self.stack) if level.loops), default=None)
        if depth is None or self.in_code(depth, variable.path) != variable:
            return []
        level = self.stack[depth]
        certain = unconditional(level.statements, level.line)
        return [one for one in level.next_round if one in certain or variable.path not in writes(one)]

    def is_visible(self, variable: Variable) -> bool:
        return self.in_cells(variable.path) == variable

    def _holder(self, variable: Variable) -> dict[str, Any]:
        if self.is_visible(variable):
            return self.namespace
        if variable.home is self.namespace and self._shown:
            return self._shown.hidden
        return variable.home if isinstance(variable.home, dict) else locals_of(variable.home)

    def read(self, variable: Variable) -> Any:
        value = self._holder(variable).get(variable.root.path, ABSENT)
        return part_of(value, variable.path) if variable.is_part and value is not ABSENT else value

    def put(self, variable: Variable, value: Any) -> None:
        """Raises if it is a part of something that can't be changed."""
        name, holder = variable.root.path, self._holder(variable)
        if variable.is_part:
            exec(f"{variable.path} = __value__", {name: holder[name], "__value__": value})
            return
        if variable.home is self.namespace or holder is self.namespace:
            holder[name] = value
        if variable.home is not self.namespace:
            write(variable.home, name, value)
