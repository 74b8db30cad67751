"""`@tpunb.colocated`: Python that runs on the hosts that hold its arguments.

It follows `jax.experimental.colocated_python`, with handles in the place of arrays.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tpunb.arrays.layout import Layout
from tpunb.client.connect import current
from tpunb.client.refs import Held, Ref
from tpunb.client.session.session import Posted, Session
from tpunb.model.errors import TpunbError
from tpunb.ops.arrays.colocated import CallColocated, InstallColocated, PredictOutputs
from tpunb.protocol.requests import new_id
from tpunb.runtime import held_values
from tpunb.transport.serialization import Parcel, children, pack, unpack

_KNOWN_SIGNATURES = 128


def colocated(target: Callable[..., Any]) -> Any:
    """Makes a function run on the hosts that hold its arguments, or a class keep one instance on each host.

    Use it as a decorator in the notebook. You call the result with handles from `tpu.ref`, and the function gets the
    arrays that they stand for. It must return device arrays, which come back as handles. After the first call with one
    kind of arguments, later calls return at once, and their errors surface when a result is used.

    Args:
        target: The function or the class.

    Returns:
        A function with a `specialize` method, or a class whose methods are such functions.

    Raises:
        TpunbError: `target` can't be called.

    Example:
        @tpunb.colocated
        def double(x):
            return 2 * x

        doubled = double(tpu.ref("x"))
    """
    if not callable(target):
        raise TpunbError(f"@tpunb.colocated goes on a function or a class, not on a {type(target).__name__}.")
    if not inspect.isclass(target):
        function = ColocatedFunction(_Resident(getattr(target, "__name__", "a function"), target))
        return functools.update_wrapper(function, target, updated=())

    class Instance:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            resident = _Resident(target.__name__, (target, args, kwargs), is_class=True)
            for name, _ in inspect.getmembers(target, inspect.isroutine):
                if not name.startswith("__") or name == "__call__":
                    vars(self)[name] = ColocatedFunction(resident, name)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if "__call__" not in vars(self):
                raise TypeError(f"{target.__name__!r} object is not callable")
            return vars(self)["__call__"](*args, **kwargs)

    return functools.update_wrapper(Instance, target, updated=())


class _Resident:
    """A function or an instance that goes to each host once, when it is first needed there."""

    def __init__(self, name: str, value: Any, is_class: bool = False) -> None:
        self.name, self._value, self._is_class = name, value, is_class
        self._held: Held | None = None
        self._ranks: set[int] = set()

    def key_on(self, session: Session, ranks: tuple[int, ...]) -> str:
        """The key under which these ranks hold it. It is sent to those that don't yet."""
        if self._held is None or self._held._is_stale:
            self._held, self._ranks = Held(session, new_id(), self.name, None), set()
        if missing := tuple(rank for rank in ranks if rank not in self._ranks):
            session.run(
                InstallColocated(self._held._key, pack(self._value, self.name), self.name, self._is_class), missing
            )
            self._ranks |= set(missing)
        return self._held._key


@dataclass(eq=False)
class ColocatedFunction:
    """What `tpunb.colocated` makes of a function or of a method."""

    _resident: _Resident
    _method: str | None = None
    in_specs: Any = None
    out_specs_fn: Callable[..., Any] | None = None
    devices: tuple[int, ...] | None = None
    # For each kind of arguments seen: the results' structure, and their layouts by path.
    _known: dict[Any, tuple[Parcel, dict[str, Layout]]] = field(default_factory=dict)

    @property
    def _name(self) -> str:
        return f"{self._resident.name}.{self._method}" if self._method else self._resident.name

    def __repr__(self) -> str:
        return f"<colocated {self._name}>"

    def specialize(
        self, in_specs: Any = None, out_specs_fn: Callable[..., Any] | None = None, devices: Iterable[Any] | None = None
    ) -> ColocatedFunction:
        """Makes a copy of the function with some of its behaviour fixed. Each argument can be given only once.

        Args:
            in_specs: The only arguments that it may be called with, as `(args, kwargs)`. Each array is given as a
                handle's `spec`, or as anything with a shape and a dtype.
            out_specs_fn: A function that gets abstract arguments on the hosts, and returns abstract results. With it,
                even the first call returns at once.
            devices: The devices to run on, as ids or as records from `tpu.info.devices`.

        Returns:
            The specialised function.

        Raises:
            TpunbError: An argument has been given before.

        Example:
            load = load_shards.specialize(devices=tpu.info.devices)
        """
        ids = None if devices is None else tuple(getattr(device, "id", device) for device in devices)
        given = {"in_specs": in_specs, "out_specs_fn": out_specs_fn, "devices": ids}
        given = {name: value for name, value in given.items() if value is not None}
        if twice := [name for name in given if getattr(self, name) is not None]:
            raise TpunbError(f"{self._name} already has its {twice[0]} specialised. Specialise the original instead.")
        if in_specs is not None and not (isinstance(in_specs, tuple) and len(in_specs) == 2):
            raise TpunbError("in_specs is a pair: the specs of the arguments, and a dict of the keywords'.")
        return replace(self, _known={}, **given)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refs: list[Ref] = []

        def note_handles(value: Any) -> Any:
            if not isinstance(value, Ref):
                return None
            value._check()
            refs.append(value)
            return held_values.lookup, (value._key,)

        arguments = pack((args, kwargs), f"{self._name}'s (args, kwargs)", note_handles)
        session = refs[0]._session if refs else current()._session
        found = _specs((args, kwargs))
        self._check_in_specs(found)
        devices, ranks = self._place(session, refs)
        function = self._resident.key_on(session, ranks)
        layouts = [layout for ref in refs for _, layout in ref._leaves]
        signature = (function, tuple(found), *((a.type_name, a.spec_name, a.mesh, a.device_ids) for a in layouts))
        if signature not in self._known:
            for ref in refs:
                ref.wait()
            if len(self._known) >= _KNOWN_SIGNATURES:
                self._known.clear()
            if self.out_specs_fn:
                call = pack((self.out_specs_fn, args, kwargs), "out_specs_fn")
                self._learn(signature, session.run(PredictOutputs(call, self._name, devices), ranks))
        expected = self._known[signature][1] if signature in self._known else None
        op = CallColocated(new_id(), function, self._method, arguments, self._name, devices, expected)
        posted: Posted | None = None
        if expected is None:
            self._learn(signature, {rank: found for rank, found in session.run(op, ranks).items() if found})
        else:
            inputs = [ref._source for ref in refs if ref._source]
            posted = session.post(op, ranks, self._name, inputs, has_handles=bool(expected))

        def handle(path: str, layout: Layout) -> Ref:
            return Ref(session, op.key + path, f"{self._name}(…){path}", ranks, [("", layout)], posted)

        return _rebuild(self._known[signature][0], handle)

    def _learn(self, signature: Any, structures: dict[int, Parcel]) -> None:
        """Remembers what a call with this kind of arguments returns, once all ranks turn out to agree on it."""
        by_rank: dict[int, dict[str, Layout]] = {rank: {} for rank in structures}
        for rank, structure in structures.items():
            _rebuild(structure, by_rank[rank].setdefault)
        first = by_rank[min(by_rank)]
        for rank, theirs in by_rank.items():
            if theirs.keys() != first.keys() or not all(theirs[path].is_like(first[path]) for path in first):
                raise TpunbError(
                    f"{self._name} returns other arrays on host {rank} than on host {min(by_rank)}. "
                    "All hosts must return their parts of the same global arrays."
                )
        self._known[signature] = structures[min(structures)], first

    def _check_in_specs(self, found: dict[str, Any]) -> None:
        expected = found if self.in_specs is None else _specs(self.in_specs)
        for path in expected.keys() | found.keys():
            want, got = expected.get(path), found.get(path)
            if want is not got and not (want and got and _matches(want, got)):
                where = ("args" if path.startswith("[0]") else "kwargs") + path[3:]
                raise TpunbError(
                    f"{self._name} was specialised for {_describe(want)} as {where}, and got {_describe(got)}. "
                    "Pass what in_specs describes, or call the original."
                )

    def _place(self, session: Session, refs: list[Ref]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The call's devices, and the ranks that own them."""
        lists = [(f"`{ref._name}`{path}", layout.device_ids) for ref in refs for path, layout in ref._leaves]
        lists = ([("specialize", self.devices)] if self.devices is not None else []) + lists
        if not lists or not lists[0][1]:
            raise TpunbError(
                f"{self._name} has no devices to run on. Pass it a handle, from tpu.ref, or call "
                ".specialize(devices=tpu.info.devices)."
            )
        source, devices = lists[0]
        for other, theirs in lists:
            if sorted(theirs) != sorted(devices):
                raise TpunbError(
                    f"{self._name} needs one list of devices, but {source} has {list(devices)} and {other} has "
                    f"{list(theirs)}. Put all arguments on the same devices."
                )
        owners = {device.id: device.rank for device in session.info.devices}
        if unknown := [device for device in devices if device not in owners]:
            raise TpunbError(f"This slice has no device {unknown[0]!r}. tpu.info.devices lists them.")
        return devices, tuple(sorted({owners[device] for device in devices}))


def _rebuild(structure: Parcel, make: Callable[[str, Layout], Any]) -> Any:
    token = held_values.receiver.set(make)
    try:
        return unpack(structure, "the result")
    finally:
        held_values.receiver.reset(token)


def _specs(value: Any, path: str = "") -> dict[str, Any]:
    """Finds the handles and the specs in nested arguments, and gives their layouts by path."""
    if isinstance(value, Ref):
        return {path + below: layout for below, layout in value._leaves}
    if isinstance(value, Layout) or (hasattr(value, "shape") and not hasattr(value, "__array__")):
        return {path: value}
    nested = children(value) if isinstance(value, dict | list | tuple) else ()
    return {found: spec for step, child in nested for found, spec in _specs(child, path + step).items()}


def _matches(spec: Any, layout: Layout) -> bool:
    if isinstance(spec, Layout):
        return spec.is_like(layout)
    return (tuple(spec.shape), str(spec.dtype)) == (layout.shape, layout.dtype)


def _describe(spec: Any) -> str:
    if isinstance(spec, Layout):
        return f"{spec.type_name}, {spec.spec_name}"
    return "no array" if spec is None else f"{spec.dtype}{list(spec.shape)}"
