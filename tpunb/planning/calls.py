"""A call, taken apart so that its function and its arguments can be evaluated without making it."""

from __future__ import annotations

import ast
import symtable

from tpunb.model.errors import TpunbError


def split_call(node: ast.AST | None) -> ast.expr:
    """An expression for `(function, args, kwargs)`. The call may be a statement, or the value of an assignment."""
    call = node.value if isinstance(node, ast.Expr | ast.Assign) else node
    if not isinstance(call, ast.Call):
        found = f"`{ast.unparse(node).partition(chr(10))[0]}` is not a call" if node else "There is no call"
        raise TpunbError(f"{found}. End with the call to compile, such as train_step(state, batch).")
    keys: list[ast.expr | None] = [ast.Constant(word.arg) if word.arg else None for word in call.keywords]
    parts = [call.func, ast.Tuple(call.args, ast.Load()), ast.Dict(keys, [word.value for word in call.keywords])]
    return ast.fix_missing_locations(ast.copy_location(ast.Tuple(parts, ast.Load()), call))


def parse_cell(code: str, filename: str) -> tuple[ast.Module, ast.expr]:
    """All but the last statement, and that statement's call, taken apart."""
    try:
        body = ast.parse(code, filename).body
    except SyntaxError as error:
        raise TpunbError(
            f"Can't read line {error.lineno}, `{(error.text or '').strip()}`, as Python: {error.msg}."
        ) from None
    return ast.Module(body[:-1], []), split_call(body[-1] if body else None)


def _names(code: str) -> tuple[set[str], set[str], set[str]]:
    """Those that it reads at once, those that its functions and classes read, and those that it binds."""
    top = symtable.symtable(code, "<cell>", "exec")
    later, tables = set(), list(top.get_children())
    while tables:
        table = tables.pop()
        later |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        tables += table.get_children()
    read = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_referenced()}
    return read, later, {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}


def free_names(code: str) -> set[str]:
    """Those that a cell reads before it binds them."""
    free: set[str] = set()
    bound: set[str] = set()
    for statement in ast.parse(code).body:
        read, _, binds = _names(ast.unparse(statement))
        if isinstance(statement, ast.AugAssign):
            read |= binds
        elif not isinstance(statement, ast.Assign | ast.AnnAssign):  # such as a loop, with its own variable
            read -= binds
        free |= read - bound
        bound |= binds
    return free | _names(code)[1] - bound
