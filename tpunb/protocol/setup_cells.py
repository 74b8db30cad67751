"""The cells that a restart replays, and what has become of their variables since."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from tpunb.guard.votes import Strictness
from tpunb.protocol.topics import Topic


@dataclass(frozen=True)
class SetupCell:
    code: str
    cell_id: str | None = None  # from the front end, where it gives one
    ranks: tuple[int, ...] | None = None
    strictness: Strictness = Strictness.FULL
    part: int = 0  # one cell of a notebook may make several setup calls
    number: int | None = None  # at its prompt, when it ran


@dataclass(frozen=True)
class LatestValue:
    data: bytes  # which only a worker opens
    is_in_place: bool  # the variable's object was changed, and others may share that


@dataclass(frozen=True)
class LatestValues:
    """What a request has done on one rank to the variables of setup cells and pushes."""

    request_id: str
    rank: int
    changed: dict[str, LatestValue | None]  # None for a value that is too large to remember, or can't be pickled
    as_replayed: tuple[str, ...]  # a replay gives these their present values


LATEST_VALUES = Topic[LatestValues]("latest values")


def remember(cells: list[SetupCell], new: SetupCell) -> list[SetupCell]:
    """Gives `cells` with `new` in the place of its old version, or else at the end."""
    old = [position for position, cell in enumerate(cells) if _is_edit(cell, new)]
    if not old:
        return [*cells, new]
    last = old[-1] if new.cell_id else old[0]
    return [*cells[: old[0]], *cells[old[0] : last + 1][: new.part], new, *cells[last + 1 :]]


def _is_edit(old: SetupCell, new: SetupCell) -> bool:
    """Whether `new` is a later version of the cell `old`."""
    if old.cell_id or new.cell_id:
        return old.cell_id == new.cell_id
    # Without ids, an edit is a cell that defines all the same names and doesn't build on their values.
    defined, (redefined, needed) = names_in(old.code)[0], names_in(new.code)
    same_names = bool(defined) and defined <= redefined and not defined & needed
    return old.ranks == new.ranks and (old.code.lstrip("\n") == new.code.lstrip("\n") or same_names)


def names_in(code: str, with_parts: bool = False) -> tuple[set[str], set[str]]:
    """The names that a cell binds, and those that it reads first. `with_parts`, `a.b[0] = 1` binds `a`."""
    try:
        statements = ast.parse(re.sub(r"(?m)^\s*[%!].*$", "", code)).body
    except SyntaxError:
        return set(), set()
    bound: set[str] = set()
    needed: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            bound.add(statement.name)
            continue
        bound |= {node.asname or node.name for node in ast.walk(statement) if isinstance(node, ast.alias)}
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        updates = isinstance(statement, ast.AugAssign)
        needed |= {name.id for name in names if updates or isinstance(name.ctx, ast.Load)} - bound
        bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
        for part in ast.walk(statement) if with_parts else ():
            if isinstance(part, ast.Attribute | ast.Subscript) and not isinstance(part.ctx, ast.Load):
                bound |= {node.id for node in ast.walk(part.value) if isinstance(node, ast.Name)}
    return bound, needed
