"""Small uses of JAX's private names."""

from __future__ import annotations

import functools
import gc
import itertools
from typing import Any

import jax

from tpunb.process import hooks
from tpunb.process.patches import Patches


def bind_cpu_collectives(ip: str, patches: Patches) -> None:
    """Has Gloo listen on the node's address. Left alone, it picks whatever the hostname resolves to."""
    from jax._src.lib import _jax

    create = _jax.make_gloo_tcp_collectives
    if "hostname" not in str(create.__doc__):  # which has the signature of a function in C++
        raise TypeError("make_gloo_tcp_collectives takes no hostname")
    patches.replace(_jax, "make_gloo_tcp_collectives", lambda **options: create(**{"hostname": ip} | options))


def number_cpus_like_chips(rank_without_chips: int, patches: Patches) -> None:
    """Gives this process the same index in the CPU's backend as in the TPU's, which starts first.

    Colocated Python pairs chips with CPU devices by that index. Left alone, the CPU's backend takes the process's
    number at the coordinator, and a chip would be paired with another host's CPU.
    """
    from jax._src import distributed, xla_bridge

    registration, state = xla_bridge._backend_factories["cpu"], distributed.global_state
    create = registration.factory

    def create_with_rank() -> Any:
        rank, chips = rank_without_chips, next(iter(xla_bridge._backends.values()), None)
        # Hosts that have not formed one slice share an index. The controller reports that, once they have started.
        if chips and len({device.process_index for device in chips.devices()}) == state.num_processes:
            rank = chips.process_index()
        process_id, state.process_id = state.process_id, rank
        try:
            return create()
        finally:
            state.process_id = process_id

    patches.replace(registration, "factory", create_with_rank)


def mesh_builders() -> Any:
    """The module whose `create_device_mesh` JAX itself calls, as in `jax.make_mesh`."""
    from jax._src import mesh_utils

    return mesh_utils


@hooks.JAX_ARRAY_PARTS.needed
def key_data(key: Any) -> Any:
    """Does what `jax.random.key_data` does, without tracing a program."""
    return key._base_array


def stacked_terms(array: Any) -> Any:
    """The ordinary array that newer JAX wraps as an unreduced one, or else `array` itself.

    It has a further dimension in front for each unreduced axis.
    """
    return array._lo_val if type(array).__name__ == "UnreducedArray" else array


@hooks.JAX_ARRAY_PARTS.needed
def retyped(array: Any, is_weak: bool, is_committed: bool) -> Any:
    """An array with the same buffers. A jitted function is compiled again if either of these differs."""
    return assemble(array.aval.update(weak_type=is_weak), array.sharding, array._arrays, is_committed)


def chosen_layout(array: Any) -> Any:
    """The order of an array's elements in a device's memory, or None if it is the device's default."""
    if not hooks.JAX_DEFAULT_LAYOUTS.install_once():
        return None
    from jax._src.interpreters.pxla import is_default_layout

    layout = array.format.layout
    return None if is_default_layout(layout, array.sharding, array.aval) else layout


@hooks.JAX_ARRAY_PARTS.needed
def ref_buffer(ref: Any) -> Any:
    """The array inside a `jax.Ref`. Reading it as `ref[...]` would launch a program."""
    return ref._refs._buf


@hooks.JAX_ARRAY_PARTS.needed
def ref_around(buffer: Any, is_weak: bool, memory_space: Any, kind: Any) -> Any:
    """A `jax.Ref` that takes the array over. `jax.new_ref` would launch a copy, which has the default layout."""
    from jax._src import core
    from jax._src.state.types import AbstractRef

    aval = AbstractRef(jax.typeof(buffer).update(weak_type=is_weak), memory_space, kind)
    return jax.Ref(aval, core.ArrayRefImpl(aval, buffer))


@hooks.JAX_ARRAY_PARTS.needed
def fill_ref(ref: Any, buffer: Any) -> None:
    """The ref takes the array over, so nothing else may use that. It launches nothing, and needs no room."""
    ref._refs._buf = buffer


@hooks.JAX_ARRAY_PARTS.needed
def forget_old_shards(array: Any) -> None:
    """JAX keeps `addressable_shards` on an array, even after a program has given a ref's array new buffers."""
    kept = vars(array).get("addressable_shards")
    if kept and array._arrays and kept[0].data is not array._arrays[0]:
        vars(array).pop("addressable_shards", None)


@hooks.JAX_ARRAY_PARTS.needed
def key_impl(key: Any) -> Any:
    """The implementation of a PRNG key. `jax.random.key_impl` doesn't take abstract keys."""
    return key.dtype._impl


@functools.cache
def array_type() -> type[Any]:
    """The class of the arrays that hold buffers, unlike tracers and PRNG keys."""
    from jax._src.array import ArrayImpl

    return ArrayImpl


def assemble(aval: Any, sharding: Any, shards: list[Any], is_committed: bool) -> Any:
    """An array of these shards, in the order of `addressable_shards`. The guard doesn't take it for a new one."""
    return array_type()(aval, sharding, shards, is_committed, True)


def buffer_address(array: Any, device: Any) -> int:
    """Where an array's shard lies on one of its local devices."""
    if array.sharding.num_devices > 1:
        array = array._arrays[tuple(array.sharding._addressable_device_assignment).index(device)]
    return int(array.unsafe_buffer_pointer())


@hooks.JAX_PROGRAM_PARTS.needed
def devices_of(program: Any) -> list[Any]:
    """The devices of a lowered or a compiled program, in the order of its partitions."""
    if isinstance(program, jax.stages.Lowered):
        return list(program._lowering._device_list or ())
    return list(program._executable._unloaded_executable.device_list)


@hooks.JAX_PROGRAM_PARTS.needed
def compile_arguments(lowered: Any) -> dict[str, Any]:
    """What JAX keeps beside a lowered program, such as its shardings."""
    return lowered._lowering.compile_args


@hooks.JAX_PROGRAM_PARTS.needed
def dropped_arguments(lowered: Any) -> list[Any]:
    """The abstract values of the arguments that a lowered program doesn't read."""
    known = lowered._lowering.compile_args
    return [aval for number, aval in enumerate(known["all_args_info"].in_avals) if number not in known["kept_var_idx"]]


def pretend_devices(devices: list[Any], patches: Patches) -> None:
    """Has JAX's mesh builders, and the user's code, take these for the default backend's devices."""
    from jax._src import xla_bridge

    real = xla_bridge.devices
    local = [device for device in devices if device.process_index == 0]

    def list_devices(backend: Any = None) -> list[Any]:
        return list(devices) if backend in (None, "tpu") else real(backend)

    patches.replace(xla_bridge, "devices", list_devices)
    patches.replace(jax, "devices", list_devices)
    patches.replace(jax, "device_count", lambda backend=None: len(list_devices(backend)))
    patches.replace(jax, "local_device_count", lambda backend=None: len(local))
    patches.replace(jax, "process_count", lambda backend=None: len(devices) // len(local))
    patches.replace(jax, "default_backend", lambda: "tpu")


@hooks.JAX_PROGRAM_PARTS.needed
def is_tracing() -> bool:
    from jax._src import core

    return not core.trace_state_clean()


@hooks.JAX_KUBERNETES.needed
def kubernetes_detector() -> Any:
    from jax._src.clusters import K8sCluster

    return K8sCluster


def pytree_functions(kind: type) -> tuple[Any, Any] | None:
    """The functions that flatten and rebuild a registered class. None if it isn't registered."""
    return _registered_functions(kind) if hooks.JAX_PYTREE_REGISTRY.install_once(_try_registry) else None


def _try_registry(_: Patches) -> None:
    functions = _registered_functions(jax.tree_util.Partial)
    if not functions or functions[1](*reversed(functions[0](jax.tree_util.Partial(abs, 1)))).args != (1,):
        raise LookupError("the registry doesn't show the functions of a class")


def _registered_functions(kind: type) -> tuple[Any, Any] | None:
    # From JAX 0.12.2 only the C++ registry has them. It shows the garbage collector each class twice, and then either
    # those two functions or the names of a dataclass's fields.
    held = gc.get_referents(jax.tree_util.default_registry)
    start = next((n + 2 for n, pair in enumerate(itertools.pairwise(held)) if pair[0] is kind is pair[1]), None)
    if start is None:
        return None
    if held[start:] and not isinstance(held[start], str | type):
        return held[start], held[start + 1]
    return _dataclass_functions(kind, list(itertools.takewhile(lambda name: isinstance(name, str), held[start:])))


def _dataclass_functions(kind: type, fields: list[str]) -> tuple[Any, Any]:
    """The functions that flatten and rebuild a registered dataclass. `fields` has its children first."""
    blank: Any = object.__new__(kind)
    for name in fields:
        object.__setattr__(blank, name, None)
    count = len(jax.tree_util.default_registry.flatten_one_level(blank)[0])

    def flatten(value: Any) -> tuple[tuple, tuple]:
        parts = tuple(getattr(value, name) for name in fields)
        return parts[:count], parts[count:]

    def rebuild(static: tuple, children: Any) -> Any:
        return kind(**dict(zip(fields, (*children, *static))))

    return flatten, rebuild


@hooks.JAX_PROGRAM_PARTS.needed
def reduce_jitted(value: Any) -> Any:
    """Pickles a jitted function so that it can still be lowered, which its own pickle can't. Gives None for others."""
    return (_rejit, (value._fun, value._jit_info)) if type(value).__name__ == "PjitFunction" else None


@hooks.JAX_PROGRAM_PARTS.needed
def jit_options(jitted: Any) -> dict[str, Any]:
    """All that `jax.jit` was given, apart from the function."""
    return {name: value for name, value in jitted._jit_info._asdict().items() if not name.startswith("fun_")}


@hooks.JAX_PROGRAM_PARTS.needed
def _rejit(function: Any, options: Any) -> Any:
    from jax._src import pjit

    return pjit._cpp_pjit(function, options)
