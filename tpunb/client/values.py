"""Values going to the hosts and coming back."""

from __future__ import annotations

import contextlib
import io
import keyword
import tokenize
from collections.abc import Callable, Mapping
from typing import Any

from tpunb.arrays.assembly import Assembly, Export
from tpunb.client.session.session import Ranks, Session
from tpunb.guard.votes import Strictness
from tpunb.model.errors import TpunbError
from tpunb.model.units import parse_bytes
from tpunb.ops.base import Op
from tpunb.ops.values import CallFunction, Pull, Push
from tpunb.transport.serialization import pack

MAX_BYTES = "2GiB"


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise TpunbError(f"{name!r} can't be a variable's name. Use letters, digits and underscores.")


def check_expression(expr: object) -> str:
    """Returns the expression without a comment at its end, which would show in titles and messages."""
    if not isinstance(expr, str):
        raise TpunbError(f"Give the expression as text, such as 'w', not as a {type(expr).__name__}.")
    code = expr.strip()
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the hosts say what is wrong with it
        *lines, last_line = code.split("\n")
        for token in tokenize.generate_tokens(io.StringIO(code).readline) if "#" in last_line else ():
            if token.type == tokenize.COMMENT and token.start[0] == len(lines) + 1:
                return "\n".join([*lines, last_line[: token.start[1]]]).strip()
    return code


def push_values(session: Session, values: Mapping[str, Any], ranks: Ranks) -> None:
    if not isinstance(values, Mapping):
        raise TpunbError(f"push takes a dict of names and values, not a {type(values).__name__}.")
    for name in values:
        check_name(name)
    try:
        parcel = pack(dict(values), "the values")  # as one, so that what they share stays shared
    except TpunbError:
        for name, value in values.items():  # for an error that names the variable
            pack(value, name)
        raise
    session.run(Push(parcel, tuple(values)), ranks)


def pull_value(session: Session, expr: str, rank: int, max_bytes: str | int) -> Any:
    op = Pull(check_expression(expr), rank, parse_bytes(max_bytes))
    return assemble(session, op, f"`{expr}`", owner=rank).value(rank)


def evaluate(session: Session, expr: str, ranks: Ranks, strictness: Strictness, max_bytes: str | int) -> list[Any]:
    op = Pull(check_expression(expr), None, parse_bytes(max_bytes))
    return assemble(session, op, f"`{expr}`", ranks, strictness).values()


def call_function(session: Session, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    if not callable(function):
        raise TpunbError(f"call takes a function, not a {type(function).__name__}. For code, use run or eval.")
    name = getattr(function, "__name__", type(function).__name__)
    op = CallFunction(pack((function, args, kwargs), f"({name}, args, kwargs)"), name, parse_bytes(MAX_BYTES))
    return assemble(session, op, f"the result of {name}").values()


def assemble(
    session: Session,
    op: Op[Export],
    name: str,
    ranks: Ranks = None,
    strictness: Strictness = Strictness.FULL,
    owner: int = 0,
) -> Assembly:
    """Runs an operation in which each rank gives its share of a value, and puts the shares together."""
    assembly = Assembly(name)
    with contextlib.closing(session.stream(op, ranks, strictness, first=owner)) as shares:
        for rank, share in shares:
            assembly.add(rank, share)
    return assembly
