"""Values going to the hosts and coming back."""

from __future__ import annotations

import dataclasses
import keyword
from collections.abc import Callable, Mapping
from typing import Any

from tpunb.arrays.assembly import Assembly, Export
from tpunb.client.session.session import Session, new_id
from tpunb.model.errors import TpunbError
from tpunb.model.units import parse_bytes
from tpunb.protocol.requests import Request
from tpunb.transport.serialization import Claim, Parcel, pack, unpack

MAX_BYTES = "2GiB"
Ranks = tuple[int, ...] | None


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise TpunbError(f"{name!r} can't be a variable's name. Use letters, digits and underscores.")


def push(session: Session, values: Mapping[str, Any], ranks: Ranks) -> None:
    if not isinstance(values, Mapping):
        raise TpunbError(f"push takes a dict of names and values, not a {type(values).__name__}.")
    for name in values:
        check_name(name)
    try:
        parcel = pack(dict(values), "the values")  # as one, so that what they share stays shared
    except TpunbError:
        for name, value in values.items():
            pack(value, name)
        raise
    session.request("push", ranks, values=session.upload(parcel, ranks), name=", ".join(values))


def pull(session: Session, expr: str, rank: int, max_bytes: str | int) -> Any:
    request = Request(
        new_id(), "pull", {"expr": check_expression(expr), "owner": rank, "limit": parse_bytes(max_bytes)}
    )
    outcome, interrupted = session.submit(request)
    # A variable that only the chosen host has is still there to be pulled.
    replies = {
        other: reply
        for other, reply in outcome.replies.items()
        if other == rank or not (reply.failure and reply.failure.kind == "missing")
    }
    shares = session.values(dataclasses.replace(outcome, replies=replies), interrupted)
    return assemble(session, shares, [rank], f"`{expr}`")[0]


def evaluate(session: Session, expr: str, ranks: Ranks, guard: bool, max_bytes: str | int) -> list[Any]:
    shares = session.request(
        "pull", ranks, guard, expr=check_expression(expr), owner=None, limit=parse_bytes(max_bytes)
    )
    return assemble(session, shares, list(shares), f"`{expr}`")


def call(session: Session, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    if not callable(function):
        raise TpunbError(f"call takes a function, not a {type(function).__name__}. For code, use run or eval.")
    name = getattr(function, "__name__", type(function).__name__)
    parcel = session.upload(pack((function, args, kwargs), f"({name}, args, kwargs)"), None)
    shares = session.request("call", call=parcel, name=name, limit=parse_bytes(MAX_BYTES))
    return assemble(session, shares, list(shares), f"the result of {name}")


def check_expression(expr: object) -> str:
    if not isinstance(expr, str):
        raise TpunbError(f"Give the expression as text, such as 'w', not as a {type(expr).__name__}.")
    return expr.strip()


def assemble(session: Session, shares: dict[int, Parcel | Claim], owners: list[int], name: str) -> list[Any]:
    assembly = Assembly(name)
    chosen = set(owners)
    for rank in sorted(shares, key=lambda rank: rank not in chosen):
        assembly.add(rank, Export.from_parcel(session.download(rank, shares[rank])))
    return [assembly.value(rank) for rank in owners]


def receive_all(session: Session, replies: dict[int, Parcel | Claim]) -> dict[int, Any]:
    """Unpacks each rank's record. Ranks that sent the same bytes share one object."""
    seen: dict[bytes, Any] = {}
    records = {}
    for rank, reply in replies.items():
        parcel = session.download(rank, reply)
        if parcel.buffers or parcel.body not in seen:
            seen[parcel.body] = unpack(parcel, "the answer")
        records[rank] = seen[parcel.body]
    return records
