"""Stands in for libtpu: CPU devices that JAX takes for a slice's chips, and XLA's partitioner on the CPU.

JAX then lowers a call exactly as it does for a TPU, with the TPU's kernels and its offloading to the host. As with
libtpu's own descriptions of devices, nothing can run on them. All of this rests on JAX's private names.
"""

from __future__ import annotations

import functools
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import pxla
from jax._src.lib import xla_client
from jax.extend.mlir import ir

from tpunb.arrays.layout import MeshInfo
from tpunb.backends.jax import compiling, private
from tpunb.backends.jax.simulated_chips import DEVICE_KINDS
from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType
from tpunb.planning.records import Compiled, Partitioned
from tpunb.process import hooks
from tpunb.process.patches import Patches

# Without its fusion, the CPU's compiler ends or gives up soon after partitioning, which saves most of its time.
_SKIPPED_PASSES = "fusion,fusion-wrapper,strip-memory-placement-annotations"
_IDS_PER_PROCESS = 2048  # the CPU's client refuses higher ids, and the partitioner doesn't mind if they repeat
_pretended: dict[Any, dict[str, Any]] = {}  # the attributes of devices, and of their clients


@functools.cache
def _cpu_client(devices: int, generation: str = "") -> Any:
    """A client keeps a thread per device for good. Generations can't share one, as JAX remembers a mesh's kind."""
    return xla_client.make_cpu_client(num_devices=devices)


def make_devices(kind: SliceType) -> list[Any]:
    _install()
    devices = _cpu_client(1 << (kind.devices - 1).bit_length(), kind.generation.name).devices()[: kind.devices]
    generation = kind.generation.name
    for number, device in enumerate(devices):
        host, local = divmod(number, kind.devices_per_host)
        coords, core = kind.locate(host, local)
        _pretended[device] = {
            "platform": "tpu",
            "device_kind": DEVICE_KINDS[generation],
            "process_index": host,
            "coords": list(coords),
            "core_on_chip": core,
            "num_cores": 2 if generation in ("v4", "v5p") else 1,
            "device_memory_bytes_limit": kind.generation.usable_bytes,
        }
    _pretended[devices[0].client] = {"platform": "tpu", "_raw_platform": "tpu"}
    return devices


@functools.cache
def _install() -> None:
    hooks.JAX_VIRTUAL_SLICE.require(_patch)


def _patch(patches: Patches) -> None:
    def pretend(owner: type, name: str) -> None:
        real = getattr(owner, name, None)

        def read(instance: Any) -> Any:
            if instance in _pretended:
                return _pretended[instance][name]
            if real is None:
                raise AttributeError(name)
            return real.__get__(instance)

        patches.add(owner, name, property(read))

    for name in ("platform", "device_kind", "process_index", "coords", "core_on_chip", "num_cores"):
        pretend(jax.Device, name)
    pretend(jax.Device, "device_memory_bytes_limit")
    for name in ("platform", "_raw_platform"):
        pretend(xla_client.Client, name)

    def compile_ahead(compile_lowered: Callable[..., Any], *args: Any, **options: Any) -> Any:
        def choose(backend: Any, *rest: Any) -> Any:
            return (_compile_on_cpu if backend in _pretended else real_compile)(backend, *rest)

        if compiler.backend_compile_and_load is not compile_to_run:  # `partition` is at work
            return compile_lowered(*args, **options)
        with mock.patch.object(compiler, "backend_compile_and_load", choose):
            return compile_lowered(*args, **options)

    def compile_to_run(backend: Any, *rest: Any) -> Any:
        _refuse_if_pretended(backend)
        return real_compile(backend, *rest)

    def put(real_put: Callable[..., Any], aval: Any, sharding: Any, *rest: Any, **options: Any) -> Any:
        _refuse_if_pretended(next(iter(sharding.device_set)))
        return real_put(aval, sharding, *rest, **options)

    real_compile = compiler.backend_compile_and_load
    patches.replace(compiler, "backend_compile_and_load", compile_to_run)
    patches.wrap(jax.stages.Lowered, "compile", compile_ahead)
    patches.wrap(pxla, "batched_device_put", put)


def _refuse_if_pretended(device_or_client: Any) -> None:
    """These devices could run a program, and a slice's arrays would then fill this machine's memory."""
    if device_or_client in _pretended:
        raise RuntimeError("The target's devices are compile-only.")


def _compile_on_cpu(backend: Any, module: Any, devices: Any, options: Any, callbacks: Any) -> Any:
    count = len(devices)
    client = backend if backend in _pretended else _cpu_client(count)
    options.device_assignment = xla_client.DeviceAssignment.create(np.arange(count)[None] % _IDS_PER_PROCESS)
    options.parameter_is_tupled_arguments = False
    options.env_option_overrides = []  # those of the TPU's compiler
    options.executable_build_options.debug_options.xla_backend_optimization_level = 0
    on = xla_client.DeviceList(tuple(client.devices()[:count]))
    return client.compile_and_load(module, executable_devices=on, compile_options=options)


def _with_plain_moves(module: Any) -> Any:
    """A copy in which moves to the host and back are spelled as the TPU's compiler has them when it partitions.

    The CPU's compiler would drop them, and the offloaded arrays would then count as being in HBM.
    """

    def respell(op: Any) -> Any:
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == "annotate_device_placement"
        ):
            is_to_host = "_host" in str(op.attributes["mhlo.frontend_attributes"])
            op.attributes["call_target_name"] = ir.StringAttr.get("MoveToHost" if is_to_host else "MoveToDevice")
            op.attributes["has_side_effect"] = ir.BoolAttr.get(False)
        return ir.WalkResult.ADVANCE

    with module.context:
        copy = ir.Module.parse(module.operation.get_asm(enable_debug_info=True))
        copy.operation.walk(respell)
    return copy


def _on_host(lowered: Any) -> list[frozenset[int]]:
    """The numbers of the arguments, and of the results, that lie in the host's memory."""
    sides = (private.compile_arguments(lowered)[name] for name in ("in_shardings", "out_shardings"))
    kinds = ([getattr(sharding, "memory_kind", None) for sharding in side] for side in sides)
    return [frozenset(number for number, kind in enumerate(side) if kind == "pinned_host") for side in kinds]


class _Dumped(Exception):
    """Ends a compilation whose executable is not wanted."""


def partition(lowered: Any, mesh: MeshInfo) -> Partitioned:
    """Has the CPU's compiler split a call between its devices, whether libtpu or this module has described them."""

    def dump(backend: Any, module: Any, devices: Any, options: Any, callbacks: Any) -> Any:
        if threading.current_thread() is not caller:  # such as a data loader's, in a worker
            return real_compile(backend, module, devices, options, callbacks)
        debug = options.executable_build_options.debug_options
        debug.xla_dump_to, debug.xla_dump_hlo_pass_re = directory, "spmd-partitioning"
        debug.xla_dump_hlo_as_text, debug.xla_disable_hlo_passes = True, _SKIPPED_PASSES
        try:
            _compile_on_cpu(backend, _with_plain_moves(module), devices, options, callbacks)
        except jax.errors.JaxRuntimeError as error:  # which matters only if it came before the dump
            raise _Dumped(str(error).partition("Suspected Python Code Location")[0].strip()) from None
        raise _Dumped

    hooks.JAX_VIRTUAL_SLICE.require()
    caller, real_compile = threading.current_thread(), compiler.backend_compile_and_load
    with tempfile.TemporaryDirectory(prefix="tpunb-hlo-") as directory:
        try:
            with mock.patch.object(compiler, "backend_compile_and_load", dump):
                # With an option that no real compilation has, no cache holds the program.
                compiling.compile_lowered(lowered, {"xla_disable_hlo_passes": _SKIPPED_PASSES})
        except _Dumped as stop:
            refusal = str(stop)
        is_split = len(mesh.device_ids) > 1
        stages = ("before_spmd-partitioning", "after_spmd-partitioning") if is_split else ("before_optimizations",) * 2
        before, after = (max(Path(directory).glob(f"*{stage}*.txt"), default=None) for stage in stages)
        if before and after:
            program = Compiled(after.read_text("utf-8"), mesh, compiling.original_of(lowered), is_optimised=False)
            return Partitioned(program, before.read_text("utf-8"), *_on_host(lowered))
    raise TpunbError(f"XLA's partitioner refused the call: {refusal[:3000]}")
