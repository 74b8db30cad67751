"""Gives CPU devices the places of a slice's chips, so that JAX lays meshes out as it does on a TPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from tpunb.backends.jax import private
from tpunb.model.generations import Coords, SliceType
from tpunb.process import hooks
from tpunb.process.patches import Patches

DEVICE_KINDS = {
    "v2": "TPU v2",
    "v3": "TPU v3",
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5p",
    "v6e": "TPU v6 lite",
    "tpu7x": "TPU7x",
}


@dataclass(frozen=True)
class Chip:
    """A TPU's device, as JAX's mesh builders see one. The CPU's own device must keep its platform."""

    id: int
    process_index: int
    slice_index: int
    coords: Coords
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"


def place_chips(kind: SliceType, devices: Sequence[Any]) -> dict[Any, Chip]:
    """The chip for which each device stands. The devices are those of whole slices, host by host."""
    chips = {}
    for position, device in enumerate(devices):
        slice_index, host = divmod(device.process_index, kind.hosts)
        place = kind.locate(host, position % kind.devices_per_host)
        chips[device] = Chip(device.id, device.process_index, slice_index, *place, DEVICE_KINDS[kind.generation.name])
    return chips


class _Layout:
    """Builds meshes in the TPU's way. A mesh that only CPUs allow is still built, with a warning."""

    def __init__(self, kind: SliceType) -> None:
        self._kind, self._chips = kind, place_chips(kind, jax.devices())
        self._is_plain = False  # while a mesh is built in the CPU's way
        self._builder: str | None = None  # the name of the function that the user has called

    def attribute(self, name: str, device: Any) -> Any:
        if self._is_plain or device not in self._chips:
            raise AttributeError(name)
        value = getattr(self._chips[device], name)
        return list(value) if name == "coords" else value

    def arrange(self, create: Callable[..., Any], mesh_shape: Any, devices: Any = None, **options: Any) -> Any:
        given = list(jax.devices() if devices is None else devices)
        if self._is_plain or not all(isinstance(device, jax.Device) and device in self._chips for device in given):
            return create(mesh_shape, devices, **options)
        if self._builder == "make_mesh" and self._kind.generation.name == "v5e":
            options["allow_split_physical_axes"] = True  # as it would have, if it had seen the chips' kind
        by_chip = {self._chips[device]: device for device in given}
        grid = create(mesh_shape, [self._chips[device] for device in given], **options)
        return np.vectorize(by_chip.__getitem__, otypes=[object])(grid)

    def with_fallback(self, build: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._builder:  # one builder has called another
            return build(*args, **options)
        self._builder = build.__name__
        try:
            try:
                return build(*args, **options)
            except (AssertionError, NotImplementedError, ValueError) as error:
                first_sentence = str(error).partition(". ")[0].rstrip(".")
                refusal, self._is_plain = f"{type(error).__name__}: {first_sentence}.", True
            mesh = build(*args, **options)
        finally:
            self._builder, self._is_plain = None, False
        print(
            f"Warning: this mesh works only in a simulation. On a real {self._kind.name}, JAX raises {refusal}\n"
            "Try mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True) within one slice, and "
            "mesh_utils.create_hybrid_device_mesh across slices.",
            file=sys.stderr,
        )
        return mesh


def install(kind: SliceType) -> None:
    """Call it once JAX has started. It does nothing if the user has chosen another number of devices."""
    if jax.local_device_count() == kind.devices_per_host:
        hooks.JAX_SIMULATED_CHIPS.install(functools.partial(_patch, _Layout(kind)))


def _patch(layout: _Layout, patches: Patches) -> None:
    for name in ("coords", "core_on_chip", "slice_index"):
        patches.add(jax.Device, name, property(functools.partial(layout.attribute, name)))
    for module in (mesh_utils, private.mesh_builders()):
        patches.wrap(module, "create_device_mesh", layout.arrange)
        patches.wrap(module, "create_device_mesh", layout.with_fallback)
    patches.wrap(jax, "make_mesh", layout.with_fallback)
