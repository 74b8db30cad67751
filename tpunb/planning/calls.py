"""Takes a call apart, so that its function and its arguments can be evaluated without making the call."""

from __future__ import annotations

import ast
import symtable
from typing import NamedTuple

from tpunb.model.errors import TpunbError


def split_call(node: ast.AST | None) -> ast.expr:
    """Turns a call into an expression that evaluates to `(function, args, kwargs)`.

    `node` may be the call itself, a statement that is only a call, or an assignment of a call's result.
    """
    call = node.value if isinstance(node, ast.Expr | ast.Assign) else node
    if not isinstance(call, ast.Call):
        found = f"`{ast.unparse(node).partition(chr(10))[0]}` is not a call" if node else "There is no call"
        raise TpunbError(f"{found}. End with the call to compile, such as train_step(state, batch).")
    keys: list[ast.expr | None] = [ast.Constant(word.arg) if word.arg else None for word in call.keywords]
    parts = [call.func, ast.Tuple(call.args, ast.Load()), ast.Dict(keys, [word.value for word in call.keywords])]
    return ast.fix_missing_locations(ast.copy_location(ast.Tuple(parts, ast.Load()), call))


def parse_cell(code: str, filename: str) -> tuple[ast.Module, ast.expr]:
    """Returns a cell's code without its last statement, and the result of `split_call` for that last statement."""
    try:
        body = ast.parse(code, filename).body
    except SyntaxError as error:
        raise TpunbError(
            f"Can't read line {error.lineno}, `{(error.text or '').strip()}`, as Python: {error.msg}."
        ) from None
    return ast.Module(body[:-1], []), split_call(body[-1] if body else None)


class _Names(NamedTuple):
    """The global names that a piece of code uses."""

    read_now: set[str]  # read at the top level
    read_later: set[str]  # read inside the code's functions and classes
    bound: set[str]  # assigned or imported at the top level


def _names(code: str) -> _Names:
    top = symtable.symtable(code, "<cell>", "exec")
    later, tables = set(), list(top.get_children())
    while tables:
        table = tables.pop()
        later |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        tables += table.get_children()
    read = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_referenced()}
    bound = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    return _Names(read, later, bound)


def free_names(code: str) -> set[str]:
    """Returns the names that a cell reads before it binds them. Their values must come from outside the cell."""
    free: set[str] = set()
    bound: set[str] = set()
    for statement in ast.parse(code).body:
        names = _names(ast.unparse(statement))
        read, binds = names.read_now, names.bound
        if isinstance(statement, ast.AugAssign):
            read |= binds
        elif not isinstance(statement, ast.Assign | ast.AnnAssign):  # such as a loop, with its own variable
            read -= binds
        free |= read - bound
        bound |= binds
    return free | (_names(code).read_later - bound)
