"""How an operation gets the values that it works on, and hands back its result."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING, Any

from tpunb.model.errors import TpunbError
from tpunb.protocol.requests import Request
from tpunb.runtime.failures import MissingName
from tpunb.transport.serialization import INLINE_BYTES, Claim, Parcel, remember_source, unpack

if TYPE_CHECKING:
    from tpunb.worker.main import Worker


def parse_expression(request: Request, expr: str) -> ast.Expression:
    remember_source(request.filename, expr.strip().splitlines(keepends=True))
    try:
        return ast.parse(expr.strip(), request.filename, "eval")
    except SyntaxError as error:
        hint = " Flags go before it." if re.search(r"\s--[a-z]", expr) else ""
        raise TpunbError(f"`{expr}` is not a Python expression: {error.msg}.{hint}") from None


def evaluate(worker: Worker, request: Request, expr: str | ast.expr) -> Any:
    tree = parse_expression(request, expr) if isinstance(expr, str) else ast.Expression(expr)
    code = compile(tree, request.filename, "eval")
    try:
        return eval(code, worker.shell.user_ns)
    except NameError as error:
        if error.name not in code.co_names:
            raise
        name = error.name
    raise MissingName(f"`{name}` is not defined there. Define it in a %%tpu cell, or send it with %tpu_push.")


def receive(worker: Worker, parcel: Parcel | Claim, name: str) -> Any:
    return unpack(worker.depot.take(parcel) if isinstance(parcel, Claim) else parcel, name)


def send(worker: Worker, parcel: Parcel) -> Parcel | Claim:
    if parcel.nbytes <= INLINE_BYTES:
        return parcel.copy()
    # A background run goes on while the notebook collects this, and may write to its arrays.
    return worker.depot.keep(parcel.copy() if worker.is_between_steps else parcel)
