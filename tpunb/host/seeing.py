"""Operations that describe values. Each host reports on what it holds, and none launches a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpunb.host.export import deleted_message
from tpunb.host.values import evaluate, send
from tpunb.records.errors import TpunbError
from tpunb.records.requests import Request
from tpunb.wire.parcels import Claim, Parcel, pack

if TYPE_CHECKING:
    from tpunb.host.worker import Worker


def array_leaves(worker: Worker, value: Any, expr: str) -> list[tuple[str, Any]]:
    if leaves := worker.backend.leaves(value):
        return leaves
    kind = type(value).__name__
    remedy = (
        "Put it on devices with jax.device_put."
        if kind == "ndarray"
        else "Name an array, or a pytree of them."
    )
    raise TpunbError(f"`{expr}` is of type {kind}, and holds no device array. {remedy}")


def _mesh(worker: Worker, request: Request, expr: str) -> Parcel | Claim:
    value = evaluate(worker, request, expr)
    if (mesh := worker.backend.mesh(value)) is None:
        raise TpunbError(
            f"`{expr}` is of type {type(value).__name__}, and has no mesh of devices. "
            "Name a Mesh, a NamedSharding or an array that has one."
        )
    return send(worker, pack(mesh, expr))


def _layouts(worker: Worker, request: Request, expr: str) -> Parcel | Claim:
    leaves = array_leaves(worker, evaluate(worker, request, expr), expr)
    layouts = [(path, worker.backend.layout(leaf)) for path, leaf in leaves]
    if all(layout.deleted for _, layout in layouts):
        raise TpunbError(deleted_message(f"`{expr}`"))
    return send(worker, pack(layouts, expr))


OPERATIONS: dict[str, Callable[..., Any]] = {"mesh": _mesh, "layouts": _layouts}
