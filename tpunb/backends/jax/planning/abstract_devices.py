"""Lets a cell that was written for a real slice run where the devices are only descriptions."""

from __future__ import annotations

import functools
import types
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from tpunb.backends.jax import private
from tpunb.process import hooks
from tpunb.process.patches import Patches

_patches = Patches()


def is_on_target(sharding: Any) -> bool:
    if not isinstance(sharding, Sharding):
        return False
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        return False
    return bool(next(iter(sharding.device_set)).platform == "tpu")


def placed(like: Any, sharding: Any) -> Any:
    aval = jax.typeof(like)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


class _Jitted:
    """Called on the target's devices, it gives abstract results."""

    def __init__(self, jitted: Any, options: dict[str, Any]) -> None:
        self._jitted, self._options = jitted, options
        functools.update_wrapper(self, jitted, updated=())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if private.is_tracing():
            return self._jitted(*args, **kwargs)
        lowered = self._jitted.lower(*args, **kwargs)
        if not any(device.platform == "tpu" for device in private.devices_of(lowered)):
            is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs)))
            return lowered.out_info if is_abstract else self._jitted(*args, **kwargs)
        results = self._jitted.eval_shape(*args, **kwargs)
        if self._options.get("out_shardings") is not None and all(
            is_on_target(a.sharding) for a in jax.tree.leaves(results)
        ):
            return results
        return jax.tree.map(placed, results, lowered.compile().output_shardings)  # only the compiler knows them


def pretend(devices: list[Any]) -> None:
    """It may be called again, with the devices of another slice."""
    jax.config.update("jax_default_device", jax.devices("cpu")[0])  # or it would be the first of `devices`
    _patches.undo()
    hooks.JAX_TARGET_DEVICES.require(functools.partial(_patch, devices), within=_patches)


def _patch(devices: list[Any], patches: Patches) -> None:
    private.pretend_devices(devices, patches)
    jit, device_put = jax.jit, jax.device_put

    def abstract_jit(function: Any = None, /, **options: Any) -> Any:
        if function is None:
            return functools.partial(abstract_jit, **options)
        return _Jitted(jit(function, **options), options)

    def abstract_put(value: Any, device: Any = None, **options: Any) -> Any:
        if isinstance(device, jax.P):
            device = device if private.is_tracing() else NamedSharding(jax.sharding.get_mesh(), device)
        if private.is_tracing() or not any(map(is_on_target, jax.tree.leaves(device))):
            return device_put(value, device, **options)
        return jax.tree.map(placed, value, jax.tree.broadcast(device, value))

    patches.replace(jax, "jit", abstract_jit)
    patches.replace(jax, "device_put", abstract_put)
