"""Says which argument has made JAX compile a function again."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import jax

from tpunb.backends.jax.guard.programs import type_name
from tpunb.process import frames, hooks
from tpunb.process.patches import Patches, require_variables

_CHANGES_SHOWN = 2


@dataclass(frozen=True)
class Signature:
    """What a compilation was for. The dicts are by the names of arguments, or of the arrays in them."""

    function: str  # its name, file and line
    statics: dict[str, Any]
    structures: dict[str, Any]
    types: dict[str, Any]
    shardings: dict[str, Any]


def signature_of(executable: Any, frame: FrameType) -> Signature | None:
    """`frame` is inside the call that has made the executable."""
    if (info := executable._all_args_info) is None or not info.debug_info.arg_names:
        return None
    count = len(info.debug_info.arg_names)
    names = [*[""] * (len(info.in_avals) - count), *info.debug_info.arg_names]  # large constants come first
    shardings = dict(zip((names[position] for position in sorted(executable._kept_var_idx)), executable._in_shardings))
    types = dict(zip(info.debug_info.arg_names, info.in_avals[-count:]))
    return Signature(info.debug_info.func_src_info, *_arguments(frame), types, shardings)


def _arguments(frame: FrameType) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of the static arguments, and the structures of the others. Only JAX's own frame has them."""
    statics: dict[str, Any] = {}
    structures: dict[str, Any] = {}
    if not hooks.JAX_CALL_ARGUMENTS.install_once(_look_for_frame):
        return statics, structures
    if call := next((outer.f_locals for outer in frames.walk(frame) if outer.f_code.co_name == "cache_miss"), None):
        options, args = call["jit_info"], call["args"]
        parameters = options.fun_signature.parameters.values() if options.fun_signature else ()
        names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
        names += [f"argument {position}" for position in range(len(names), len(args))]
        static = {*options.static_argnames, *(names[n] for n in options.static_argnums if -len(args) <= n < len(args))}
        for name, value in (*zip(names, args), *call["kwargs"].items()):
            if name in static:
                statics[name] = value
            else:
                structures[name] = jax.tree.structure(value)
    return statics, structures


def _look_for_frame(_: Patches) -> None:
    from jax._src import pjit

    inner = {getattr(constant, "co_name", None): constant for constant in pjit._cpp_pjit.__code__.co_consts}
    require_variables(inner["cache_miss"], "jit_info", "args", "kwargs")


def explain(new: Signature, earlier: Iterable[Signature]) -> str:
    """Compares a signature with the most similar of the earlier ones, which are given with the newest first."""
    changes = min((_changes(old, new) for old in earlier), key=len)
    if not changes:
        return "Its arguments are as before, so it was jitted anew, or a setting or the mesh has changed."
    more = f", and {len(changes) - _CHANGES_SHOWN:,} more have changed" if len(changes) > _CHANGES_SHOWN else ""
    return f"{'; '.join(changes[:_CHANGES_SHOWN])}{more}."


def _changes(old: Signature, new: Signature) -> list[str]:
    def differing(before: dict[str, Any], now: dict[str, Any]) -> list[tuple[str, Any, Any]]:
        return [(name, before[name], now[name]) for name in now if name in before and before[name] != now[name]]

    given = (
        {*old.statics, *old.structures} ^ {*new.statics, *new.structures} if old.structures and new.structures else ()
    )
    changes = [f"`{name}` is given in only one of the calls" for name in sorted(given)]
    for name, before, now in differing(old.statics, new.statics):
        changes.append(f"The static argument `{name}` is now {reprlib.repr(now)}, and was {reprlib.repr(before)}")
    for name, _, _ in differing(old.structures, new.structures):
        changes.append(f"`{name}` has another pytree structure")
    retyped = differing(*({name: _type(one) for name, one in side.types.items()} for side in (old, new)))
    changes += [f"`{name}` is now {now}, and was {before}" for name, before, now in retyped]
    moved = differing(*({name: _layout(one) for name, one in side.shardings.items() if name} for side in (old, new)))
    return changes or [f"`{name}` is now {now}, and was {before}" for name, before, now in moved]


def _type(value: Any) -> str:
    return type_name(value) + (" from a Python number" if getattr(value, "weak_type", False) else "")


def _layout(sharding: Any) -> str:
    if isinstance(sharding, jax.NamedSharding):
        axes = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
        return f"sharded as {sharding.spec} over {axes}"
    return "on one device" if sharding.num_devices == 1 else f"sharded as {sharding}"
