"""Describes compiled programs for the guard: which hosts they span, and what they compute."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.guard import alone
from tpunb.backends.jax.hooks.compilations import Compilation
from tpunb.guard.votes import Program, as_group

# JAX finds a Python function again by its address, which it writes into these two operations.
_ADDRESS = re.compile(r'(@(?:CustomSPMDPartitioning|InspectSharding)\(.*?backend_config = )"(?:[^"\\]|\\.)*"')
# The names of outputs come from the keys of pytrees, and those of functions from anything that users call them.
_LABEL = re.compile(r'jax\.(?:result|arg)_info = "(?:[^"\\]|\\.)*"')
_SYMBOL = re.compile(r'@(?:[\w$.]+|"(?:[^"\\]|\\.)*")')
_DEFINITION = re.compile(rf"^\s*(?:module|func\.func \w+) ({_SYMBOL.pattern})", re.MULTILINE)
_IMPURE = re.compile(r"stablehlo\.rng |has_side_effect = true")
_IN_JAX = f" at {os.path.dirname(jax.__file__)}{os.sep}"
_METADATA = re.compile(r', metadata=\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\}')


def without_private_parts(text: str) -> str:
    """StableHLO without what may differ between processes and has no effect on the compiled program."""
    numbers = {symbol: f"@{number}" for number, symbol in enumerate(_DEFINITION.findall(text))}
    text = _LABEL.sub("", _ADDRESS.sub(r"\1", text))
    return _SYMBOL.sub(lambda symbol: numbers.get(symbol[0], symbol[0]), text)


class _Source(NamedTuple):
    """What is known of a program from its compilation."""

    digest: bytes = b""  # an executable that was deserialised has none
    is_pure: bool = False
    local_form: alone.LocalForm | None = None


def fingerprints_must_match() -> bool:
    """A TPU halts if hosts launch executables whose fingerprints differ, and from JAX 0.11 CPUs hang."""
    return jax.default_backend() == "tpu" or jax.__version_info__ >= (0, 11)


class Programs:
    """Describes the executables that span hosts."""

    def __init__(self) -> None:
        self._rank, self._world_size = jax.process_index(), jax.process_count()
        self._sources: weakref.WeakKeyDictionary[Any, _Source] = weakref.WeakKeyDictionary()  # by executable
        self._programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()

    def note(self, compilation: Compilation) -> None:
        """Listens to compilations. A fingerprint would not do: it misses large constants, and has source locations."""
        computation, executable, options = compilation
        if not self._spans_hosts(executable):
            return
        text = computation.stablehlo().operation.get_asm(enable_debug_info=False)
        digest = xxhash.xxh3_128(without_private_parts(text).encode())
        digest.update(repr(sorted(pair for pair in options.items() if not pair[0].startswith("xla_dump"))).encode())
        if "@CustomSPMDPartitioning" in text:  # what each device does there is known only once it is compiled
            digest.update(_METADATA.sub("", "%" + executable.as_text().partition("\n%")[2]).encode())
        for constant in computation.const_args:
            if getattr(constant, "is_fully_addressable", True):
                digest.update(np.asarray(private.key_data(constant) if arrays.is_key(constant) else constant).tobytes())
        known = executable._unloaded_executable
        is_pure = not (known.host_callbacks or known.ordered_effects or known.unordered_effects or _IMPURE.search(text))
        local_form = alone.local_form(computation, executable, text) if is_pure else None
        self._sources[executable] = _Source(digest.digest(), is_pure, local_form)

    def local_form(self, executable: Any) -> alone.LocalForm | None:
        return self._sources.get(executable, _Source()).local_form

    def describe(self, executable: Any, call: Any) -> Program | None:
        """Gives None for a program that doesn't span hosts."""
        if executable not in self._programs and self._spans_hosts(executable):
            self._programs[executable] = self._identify(executable, call)
        return self._programs.get(executable)

    def _identify(self, executable: Any, call: Any) -> Program:
        devices, source = _devices_of(executable), self._sources.get(executable, _Source())
        digest = xxhash.xxh3_64(repr([device.id for device in devices]).encode() + source.digest)
        if fingerprints_must_match() or not source.digest:
            digest.update(executable.xla_executable.fingerprint or b"")
        name = call.name[4:-1] if call.name.startswith("jit(") else call.name
        info = executable._all_args_info
        arguments = info.in_avals if info else executable.in_avals
        shown = [_kind_of(argument) for argument in arguments[:3]]
        if len(arguments) > 3:
            shown.append(f"… {len(arguments) - 3} more")
        return Program(
            as_group(tuple(sorted({device.process_index for device in devices})), self._world_size),
            digest.intdigest(),
            f"{name.lstrip('_')}({', '.join(shown)})",
            _argument_names(executable),
            is_pure=source.is_pure,
            may_run_alone=source.local_form is not None,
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
    """The names of the arguments that the program uses. Those of JAX's own functions mean nothing to the user."""
    info = executable._all_args_info
    names = info.debug_info.arg_names if info else None
    if names and _IN_JAX in info.debug_info.func_src_info:
        names = [str(position + 1) for position in range(len(names))]
    return tuple(name for position, name in enumerate(names or ()) if position in executable._kept_var_idx)


def type_name(value: Any) -> str:
    """A value's type as messages show it, such as `float32[8,8]`."""
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return type(value).__name__
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"
