"""Runs a program that spans hosts on one device of this host, when the other hosts don't ask for it.

A program's StableHLO describes the whole computation, and only annotations say how it is split. Without those, it is a
program for one device.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.hooks.fast_path import placing_arguments
from tpunb.backends.jax.hooks.followers import Results
from tpunb.backends.jax.hooks.launching import plain_array, results_of
from tpunb.process.frames import call_site
from tpunb.process.log import logger

# An operation that moves data between devices. A Pallas kernel can do so too, and the text doesn't always say whether.
_COMMUNICATES = re.compile(
    r" (all-reduce|all-gather|all-to-all|ragged-all-to-all|reduce-scatter|collective-[a-z]+)(-start)?\("
    r"| (send|recv)\((?!.*is_host_transfer=true)"
    r'|custom_call_target="[^"]*(tpu_custom_call|mosaic)'
    r"|megascale",  # between slices, a collective becomes transfers to and from the host
    re.IGNORECASE,
)
# These give each device something else to do, or are unknown to a compiler that partitions nothing.
_NEEDS_ITS_DEVICES = re.compile(r"manual_computation|SPMDFullToShardShape|CustomSPMDPartitioning|InspectSharding")
_ANNOTATIONS = "sdy.sharding", "mhlo.sharding", "arg_attrs", "res_attrs"  # the last two have donation too


def communicates(hlo: str) -> bool:
    """Whether a compiled program, given as text, may exchange data between devices."""
    return _COMMUNICATES.search(hlo) is not None


def local_form(computation: Any, executable: Any, text: str) -> LocalForm | None:
    """For a program without effects. It is None unless each host has all of its arrays whole, and needs no other."""
    unloaded = executable._unloaded_executable
    if unloaded.mut:
        return None
    values = zip((*executable.in_avals, *executable.out_avals), (*executable._in_shardings, *executable._out_shardings))
    if not all(_is_whole_on_each_host(sharding, aval.shape) for aval, sharding in values):
        return None
    return (
        None if _NEEDS_ITS_DEVICES.search(text) or _has_collectives(executable) else LocalForm(computation, executable)
    )


@functools.lru_cache(maxsize=1024)
def _is_whole_on_each_host(sharding: Any, shape: tuple[int, ...]) -> bool:
    if "host" in (sharding.memory_kind or "") or getattr(getattr(sharding, "spec", None), "unreduced", None):
        return False
    if sharding.is_fully_replicated:
        return True
    places: dict[int, set[str]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        places.setdefault(device.process_index, set()).add(repr(index))
    return len(set(map(frozenset, places.values()))) == 1


def _has_collectives(executable: Any) -> bool:
    try:
        modules = executable.xla_executable.hlo_modules()
    except jax.errors.JaxRuntimeError:  # a runtime need not show its programs
        return True
    return not modules or any(communicates(module.to_string()) for module in modules)


class LocalForm:
    """A program for this host alone. It is compiled when it is first needed, and donates nothing."""

    def __init__(self, computation: Any, executable: Any) -> None:
        self._outputs = list(zip(executable.out_avals, executable._out_shardings))
        self._computation = copy.copy(computation)
        self._computation._executable = None

    def run(self, arguments: Sequence[Any]) -> Results:
        """The outputs are sharded as a launch on all hosts would leave them. So no code can tell how they were made."""
        from jax._src.interpreters import pxla
        from jax._src.lib import xla_client

        outputs, reuse = [], xla_client.ArrayCopySemantics.REUSE_INPUT
        with jax.set_mesh(None), jax.transfer_guard("allow"), placing_arguments():
            for own, (aval, sharding) in zip(self._executable.unsafe_call(*map(_own_copy, arguments)), self._outputs):
                (shards,) = pxla.shard_args([sharding], [None], [reuse], [own])
                outputs.append(pxla.global_aval_to_result_handler(aval, sharding, True)(shards))
        return results_of(outputs)

    @functools.cached_property
    def _executable(self) -> Any:
        from jax._src.lib import xla_client

        logger.info("Compiling %s for this host alone, at %s.", self._computation._name, call_site())
        local, known = copy.copy(self._computation), self._computation.compile_args
        device = jax.local_devices(backend=known["backend"])[0]
        ins, outs = ([_unsharded(aval) for aval in known[f"global_{side}_avals"]] for side in ("in", "out"))
        sharding = jax.sharding.SingleDeviceSharding(device)
        local._hlo, local._device_list = _without_shardings(local._hlo), xla_client.DeviceList((device,))
        local.compile_args = known | {
            "global_in_avals": ins,
            "global_out_avals": outs,
            "in_shardings": [sharding] * len(ins),
            "out_shardings": [sharding] * len(outs),
            "in_layouts": [None] * len(ins),
            "out_layouts": [None] * len(outs),
            "kept_var_idx": set(range(len(ins))),
            "committed": False,
            "num_devices": 1,
            "all_args_info": None,
            "intermediate_shardings": None,
            "context_mesh": None,
        }
        return local.compile()


def _unsharded(aval: Any) -> Any:
    return jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _own_copy(value: Any) -> Any:
    array = plain_array(value)
    if not arrays.is_array(array) or array.sharding.num_devices == 1:
        return value
    if array.is_fully_replicated:
        own = array.addressable_data(0)
    else:
        own = np.empty(array.shape, array.dtype)
        for shard in array.addressable_shards:
            own[shard.index] = shard.data
    return own if array is value else jax.random.wrap_key_data(own, impl=private.key_impl(value))


def _operations(outer: Any) -> Iterator[Any]:
    for region in outer.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _operations(inner.operation)
    yield outer


def _without_shardings(original: Any) -> Any:
    from jax._src.lib.mlir import ir

    with original.context:
        module = ir.Module.parse(original.operation.get_asm(enable_debug_info=True))
        for operation in list(_operations(module.operation)):
            attributes = operation.attributes
            is_constraint = "call_target_name" in attributes and attributes["call_target_name"].value == "Sharding"
            if is_constraint or operation.name.startswith("sdy."):
                for result, operand in zip(operation.results, operation.operands):
                    result.replace_all_uses_with(operand)
                operation.erase()
                continue
            for name in _ANNOTATIONS:
                if name in attributes:
                    del attributes[name]
        module.operation.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
    return module
