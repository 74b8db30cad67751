"""Values that the notebook holds by handle, and functions that run on them where they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpunb.arrays.assembly import Export
from tpunb.arrays.export import export
from tpunb.arrays.layout import Layout
from tpunb.arrays.shards import array_leaves, concrete, data_layout, select, wait_until_ready
from tpunb.arrays.values import Positions
from tpunb.model.errors import TpunbError
from tpunb.ops.expressions import evaluate, receive, send
from tpunb.protocol.requests import Request
from tpunb.runtime.handles import Output, held, lookup
from tpunb.transport.serialization import Claim, Parcel, pack

if TYPE_CHECKING:
    from tpunb.worker.main import Worker

Sent = Parcel | Claim


def _layout(worker: Worker, leaf: Any) -> Layout:
    array = worker.backend.as_array(leaf)
    return data_layout(worker, leaf, array) if array else worker.backend.layout(leaf)


def _hold(worker: Worker, key: str, value: Any, name: str) -> Sent:
    layouts = [(path, _layout(worker, leaf)) for path, leaf in array_leaves(worker, value, name)]
    held[key] = value
    return send(worker, pack(layouts, name))


def _ref(worker: Worker, request: Request, key: str, expr: str) -> Sent:
    return _hold(worker, key, evaluate(worker, request, expr), expr)


def _child(worker: Worker, request: Request, key: str, parent: str, step: Any, is_attribute: bool, name: str) -> Sent:
    try:
        value = getattr(lookup(parent), step) if is_attribute else lookup(parent)[step]
    except (AttributeError, LookupError, TypeError) as error:
        raise TpunbError(f"There is no {name}: {type(error).__name__}: {error}.") from None
    return _hold(worker, key, value, name)


def _fetch(worker: Worker, request: Request, key: str, name: str, owner: int, limit: int) -> Sent:
    share = export(worker.backend, worker.devices, worker.rank, lookup(key), name, worker.rank == owner, limit)
    return send(worker, share.to_parcel())


def _select(worker: Worker, request: Request, key: str, name: str, wanted: list[Positions]) -> Sent:
    array = concrete(worker, lookup(key), name)
    wait_until_ready([array], name, float("inf"))
    return send(worker, Export(pieces=[(None, index, part) for index, part in select(array, wanted)]).to_parcel())


def _keep(worker: Worker, request: Request, key: str, value: Sent, name: str, call: bool = False) -> None:
    received = receive(worker, value, name)
    held[key] = received[0](*received[1], **received[2]) if call else received


def _drop(worker: Worker, request: Request, keys: list[str]) -> None:
    for key in keys:
        held.pop(key, None)


def _describe_outputs(worker: Worker, outputs: Any, what: str, devices: tuple[int, ...]) -> tuple[Any, dict[str, Any]]:
    """The outputs' structure with a stand-in for each array, and the arrays by path."""
    leaves = {}

    def stand_in(path: str, leaf: Any) -> Output:
        if [below for below, _ in worker.backend.leaves(leaf)] != [""]:
            raise TpunbError(
                f"{what}{path} is of type {type(leaf).__name__}. A colocated function returns device arrays: "
                "build one with jax.make_array_from_single_device_arrays."
            )
        if (layout := _layout(worker, leaf)).device_ids and sorted(layout.device_ids) != sorted(devices):
            raise TpunbError(
                f"{what}{path} is on devices {list(layout.device_ids)}, not on the call's {list(devices)}. "
                "Give it a sharding over those, such as an argument's."
            )
        leaves[path] = leaf
        return Output(path, layout)

    return worker.backend.map_leaves(stand_in, outputs), leaves


def _predict(worker: Worker, request: Request, call: Sent, name: str, devices: tuple[int, ...]) -> Sent:
    out_specs_fn, args, kwargs = receive(worker, call, name)

    def abstract(path: str, leaf: Any) -> Any:
        return worker.backend.abstract(leaf) if worker.backend.as_array(leaf) else leaf

    args, kwargs = worker.backend.map_leaves(abstract, (args, kwargs))
    structure, leaves = _describe_outputs(worker, out_specs_fn(*args, **kwargs), "out_specs_fn's result", devices)
    if unplaced := [path for path, leaf in leaves.items() if leaf.sharding is None]:
        raise TpunbError(f"out_specs_fn's result{unplaced[0]} has no sharding. Give it one, such as an argument's.")
    return send(worker, pack(structure, name))


def _colocated(
    worker: Worker, request: Request, function: str, method: str | None, arguments: Sent, name: str,
    devices: tuple[int, ...], expected: dict[str, Layout] | None,
) -> Sent | None:  # fmt: skip
    args, kwargs = receive(worker, arguments, f"the arguments of {name}")
    target = getattr(lookup(function), method) if method else lookup(function)
    structure, leaves = _describe_outputs(worker, target(*args, **kwargs), f"The result of {name}", devices)
    if expected is not None:
        got = {path: _layout(worker, leaf) for path, leaf in leaves.items()}
        for path in sorted(expected.keys() | got.keys()):
            if not (path in expected and path in got and expected[path].is_like(got[path])):
                was, now = (
                    f"{d[path].type_name}, {d[path].spec_name}" if path in d else "nothing" for d in (expected, got)
                )
                raise TpunbError(
                    f"The result of {name}{path} breaks its spec: expected {was}, got {now}. For one kind of "
                    "arguments, a colocated function must always return the same shapes and shardings."
                )
    held.update({request.id + path: leaf for path, leaf in leaves.items()})
    return send(worker, pack(structure, name)) if expected is None else None


OPERATIONS: dict[str, Callable[..., Any]] = {
    "ref": _ref,
    "child": _child,
    "fetch": _fetch,
    "select": _select,
    "keep": _keep,
    "predict": _predict,
    "colocated": _colocated,
    "drop": _drop,
}
