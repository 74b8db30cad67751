"""Python that runs where the data is, for `@tpunb.colocated`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpunb.arrays.layout import Layout
from tpunb.arrays.shards import data_layout
from tpunb.model.errors import TpunbError
from tpunb.ops.base import Op
from tpunb.runtime import held_values
from tpunb.transport.serialization import Parcel, pack, unpack

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class InstallColocated(Op[None]):
    """Holds a function under `key`, or else makes an instance of a class and holds that."""

    key: str
    value: Parcel  # holds the function; or else the class, its arguments and its keywords
    name: str
    is_class: bool

    def run(self, host: OpContext) -> None:
        value = unpack(self.value, self.name)
        if self.is_class:
            cls, args, kwargs = value
            value = cls(*args, **kwargs)
        host.hold(self.key, value)


@dataclass(frozen=True)
class PredictOutputs(Op[Parcel]):
    """Calls a colocated function's `out_specs_fn` with abstract arguments, and gives the structure of the outputs."""

    call: Parcel  # holds `out_specs_fn`, the arguments and the keywords
    name: str
    devices: tuple[int, ...]

    def run(self, host: OpContext) -> Parcel:
        out_specs_fn, args, kwargs = unpack(self.call, self.name)
        builder = host.backend.require(host.backend.builder, "out_specs_fn", "Leave it out.")

        def abstract(path: str, leaf: Any) -> Any:
            return builder.abstract(leaf) if host.arrays.as_array(leaf) else leaf

        args, kwargs = host.arrays.map_leaves(abstract, (args, kwargs))
        specs = out_specs_fn(*args, **kwargs)
        structure, leaves = _describe_outputs(host, specs, "out_specs_fn's result", self.devices)
        if unplaced := [path for path, leaf in leaves.items() if leaf.sharding is None]:
            raise TpunbError(f"out_specs_fn's result{unplaced[0]} has no sharding. Give it one, such as an argument's.")
        return pack(structure, self.name)


@dataclass(frozen=True)
class CallColocated(Op[Parcel | None]):
    """Calls a held function, and holds each array that it returns under `key` plus the array's path.

    It gives the structure of the outputs, unless the notebook has said what it expects.
    """

    key: str
    function: str  # the key of the function, or of the instance
    method: str | None
    arguments: Parcel
    name: str
    devices: tuple[int, ...]
    expected: dict[str, Layout] | None

    def run(self, host: OpContext) -> Parcel | None:
        args, kwargs = unpack(self.arguments, f"the arguments of {self.name}")
        host.runtime.check_same(self.name, "arguments", (args, kwargs))
        held = held_values.lookup(self.function)
        function = getattr(held, self.method) if self.method else held
        structure, leaves = _describe_outputs(
            host, function(*args, **kwargs), f"The result of {self.name}", self.devices
        )
        if self.expected is not None:
            self._check(self.expected, {path: data_layout(host.arrays, leaf) for path, leaf in leaves.items()})
        for path, leaf in leaves.items():
            host.hold(self.key + path, leaf)
        return pack(structure, self.name) if self.expected is None else None

    def _check(self, expected: dict[str, Layout], got: dict[str, Layout]) -> None:
        def describe(layout: Layout | None) -> str:
            return f"{layout.type_name}, {layout.spec_name}" if layout else "nothing"

        for path in sorted(expected.keys() | got.keys()):
            was, now = expected.get(path), got.get(path)
            if not (was and now and was.is_like(now)):
                raise TpunbError(
                    f"The result of {self.name}{path} breaks its spec: expected {describe(was)}, got {describe(now)}. "
                    "For one kind of arguments, a colocated function must always return the same shapes and shardings."
                )


def _describe_outputs(host: OpContext, outputs: Any, what: str, devices: tuple[int, ...]) -> tuple[Any, dict[str, Any]]:
    """The outputs' structure with a stand-in for each array, and the arrays by path."""
    leaves = {}

    def stand_in(path: str, leaf: Any) -> held_values.ReturnedArray:
        if [below for below, _ in host.arrays.leaves(leaf)] != [""]:
            raise TpunbError(
                f"{what}{path} is of type {type(leaf).__name__}. A colocated function returns device arrays: "
                "build one with jax.make_array_from_single_device_arrays."
            )
        layout = data_layout(host.arrays, leaf)
        if layout.device_ids and sorted(layout.device_ids) != sorted(devices):
            raise TpunbError(
                f"{what}{path} is on devices {list(layout.device_ids)}, not on the call's {list(devices)}. "
                "Give it a sharding over those, such as an argument's."
            )
        leaves[path] = leaf
        return held_values.ReturnedArray(path, layout)

    return host.arrays.map_leaves(stand_in, outputs), leaves
