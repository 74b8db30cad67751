"""Describes compiled programs for the guard: which hosts they span, what they compute, and whether they communicate."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xxhash

from tpunb.backends.jax import arrays, private
from tpunb.guard.votes import Program, as_group
from tpunb.process.patches import Patches

# From this version, hosts whose executables have different fingerprints hang in a collective.
FINGERPRINTS_MUST_MATCH = jax.__version_info__ >= (0, 11)
# An operation that moves data between devices. A Pallas kernel can do so too, and the text doesn't always say whether.
_COMMUNICATES = re.compile(
    r" (all-reduce|all-gather|all-to-all|ragged-all-to-all|reduce-scatter|collective-[a-z]+)(-start)?\("
    r"| (send|recv)\((?!.*is_host_transfer=true)"
    r'|custom_call_target="[^"]*(tpu_custom_call|mosaic|megascale)',
    re.IGNORECASE,
)


def communicates(hlo: str) -> bool:
    """Whether a compiled program, given as text, may exchange data between devices."""
    return _COMMUNICATES.search(hlo) is not None


@dataclass(frozen=True)
class _Source:
    """What is known of a program from before it was compiled."""

    digest: bytes = b""
    argument_names: tuple[str, ...] = ()


class Programs:
    """Knows the program of each `call`, which is JAX's object that launches one executable."""

    def __init__(self, patches: Patches) -> None:
        from jax._src.interpreters import pxla

        self.treat_local_as_spanning = False  # lets the self-test run on this host alone
        self._rank, self._world_size = jax.process_index(), jax.process_count()
        self._programs: weakref.WeakKeyDictionary[Any, Program | None] = weakref.WeakKeyDictionary()
        self._sources: weakref.WeakKeyDictionary[Any, _Source] = weakref.WeakKeyDictionary()
        patches.wrap(pxla.MeshComputation, "compile", self._compile)

    def spans_hosts(self, call: Any) -> bool:
        """Whether this rank and others take part in the program."""
        devices = _devices_of(call)
        return any(device.process_index == self._rank for device in devices) and self._has_other_ranks(devices)

    def describe(self, call: Any, arguments: Sequence[Any]) -> Program | None:
        """Gives None for a program that doesn't span hosts."""
        if call not in self._programs:
            self._programs[call] = self._identify(call, arguments) if self.spans_hosts(call) else None
        return self._programs[call]

    def _has_other_ranks(self, devices: Any) -> bool:
        return self.treat_local_as_spanning or any(device.process_index != self._rank for device in devices)

    def _compile(self, original: Any, computation: Any, *args: Any, **kwargs: Any) -> Any:
        devices = computation._device_list
        if computation._executable is not None or (devices is not None and not self._has_other_ranks(devices)):
            return original(computation, *args, **kwargs)
        # Not the executable's fingerprint, which misses device order and includes source locations.
        digest = xxhash.xxh3_128(computation.stablehlo().operation.get_asm(enable_debug_info=False).encode())
        digest.update(repr((computation._compiler_options_kvs, args, kwargs.get("compiler_options"))).encode())
        for constant in computation.const_args:
            if getattr(constant, "is_fully_addressable", True):
                digest.update(np.asarray(private.key_data(constant) if arrays.is_key(constant) else constant).tobytes())
        executable = original(computation, *args, **kwargs)
        build, source = executable.build_unsafe_call, _Source(digest.digest(), _argument_names(executable))

        def build_and_remember() -> Any:
            call = build()
            self._sources[call] = source
            return call

        executable.build_unsafe_call = build_and_remember
        return executable

    def _identify(self, call: Any, arguments: Sequence[Any]) -> Program:
        devices, source = _devices_of(call), self._sources.get(call, _Source())
        digest = xxhash.xxh3_64(repr([device.id for device in devices]).encode() + source.digest)
        if FINGERPRINTS_MUST_MATCH or not source.digest:  # one that was deserialised has no digest
            digest.update(call.xla_executable.fingerprint or b"")
        name = call.name[4:-1] if call.name.startswith("jit(") else call.name
        shown = [type_name(argument) for argument in arguments[:3]]
        if len(arguments) > 3:
            shown.append(f"… {len(arguments) - 3} more")
        return Program(
            as_group(tuple(sorted({device.process_index for device in devices})), self._world_size),
            digest.intdigest(),
            f"{name.lstrip('_')}({', '.join(shown)})",
            _has_collectives(call.xla_executable),
            source.argument_names,
        )


def _devices_of(call: Any) -> Sequence[Any]:
    shardings = [*call.out_handler.out_shardings, *call.in_handler.in_shardings]
    return max((sharding._device_assignment for sharding in shardings), key=len, default=())


def _argument_names(executable: Any) -> tuple[str, ...]:
    """The names of the arguments that the program uses."""
    info = executable._all_args_info
    names = info.debug_info.arg_names if info else None
    return tuple(name for position, name in enumerate(names or ()) if position in executable._kept_var_idx)


def _has_collectives(executable: Any) -> bool:
    try:
        modules = executable.hlo_modules()
    except jax.errors.JaxRuntimeError:  # a runtime need not show its programs
        return True
    return not modules or any(communicates(module.to_string()) for module in modules)


def type_name(value: Any) -> str:
    """A value's type as messages show it, such as `float32[8,8]`."""
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return type(value).__name__
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"
