"""Describes compiled programs for the guard: which hosts they span, what they compute, and whether they communicate."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xxhash

from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.hooks.compilations import Compilation
from tpunb.guard.votes import Program, as_group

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


def fingerprints_must_match() -> bool:
    """A TPU halts if hosts launch executables whose fingerprints differ, and from JAX 0.11 CPUs hang."""
    return jax.default_backend() == "tpu" or jax.__version_info__ >= (0, 11)


class Programs:
    """Describes the executables that span hosts."""

    def __init__(self) -> None:
        self._rank, self._world_size = jax.process_index(), jax.process_count()
        self._digests: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()  # by executable

    def note(self, compilation: Compilation) -> None:
        """Listens to compilations. A fingerprint would not do: it misses large constants, and has source locations."""
        computation, executable, options = compilation
        if not self._spans_hosts(executable):
            return
        digest = xxhash.xxh3_128(computation.stablehlo().operation.get_asm(enable_debug_info=False).encode())
        digest.update(repr(options).encode())
        for constant in computation.const_args:
            if getattr(constant, "is_fully_addressable", True):
                digest.update(np.asarray(private.key_data(constant) if arrays.is_key(constant) else constant).tobytes())
        self._digests[executable] = digest.digest()

    def describe(self, executable: Any, name: str) -> Program | None:
        """Gives None for a program that doesn't span hosts."""
        if not self._spans_hosts(executable):
            return None
        devices, source = _devices_of(executable), self._digests.get(executable, b"")
        digest = xxhash.xxh3_64(repr([device.id for device in devices]).encode() + source)
        if fingerprints_must_match() or not source:  # one that was deserialised has no digest
            digest.update(executable.xla_executable.fingerprint or b"")
        name = name[4:-1] if name.startswith("jit(") else name
        info = executable._all_args_info
        arguments = info.in_avals if info else executable.in_avals
        shown = [_kind_of(argument) for argument in arguments[:3]]
        if len(arguments) > 3:
            shown.append(f"… {len(arguments) - 3} more")
        return Program(
            as_group(tuple(sorted({device.process_index for device in devices})), self._world_size),
            digest.intdigest(),
            f"{name.lstrip('_')}({', '.join(shown)})",
            _has_collectives(executable.xla_executable),
            _argument_names(executable),
        )

    def _spans_hosts(self, executable: Any) -> bool:
        """Whether this rank and others take part in the program."""
        ranks = {device.process_index for device in _devices_of(executable)}
        return self._rank in ranks and len(ranks) > 1


def _kind_of(aval: Any) -> str:
    if getattr(aval, "weak_type", False) and not aval.shape:  # as a Python number is
        return aval.dtype.name.rstrip("0123456789")
    return type_name(aval)


def _devices_of(executable: Any) -> Sequence[Any]:
    return executable._unloaded_executable.device_list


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
