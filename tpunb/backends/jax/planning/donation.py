"""Finds what a function that is not jitted donates to the jitted functions that it calls.

To compile such a function, tpunb jits it, and JAX ignores a donation that is inside another jitted function.
"""

from __future__ import annotations

from typing import Any

import jax

from tpunb.backends.jax import compiling


def jit_with_inner_donation(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, list[str]]:
    """Returns a jitted function that donates the same arguments, and notes on donations that it can't repeat."""
    with compiling.apart():
        jaxpr = jax.jit(function).trace(*args, **kwargs).jaxpr.jaxpr
    donated = {
        id(value)
        for call in jaxpr.eqns
        for value, is_donated in zip(call.invars, call.params.get("donated_invars", ()))
        if is_donated
    }
    flags = jax.tree.unflatten(jax.tree.structure((args, kwargs)), [id(value) in donated for value in jaxpr.invars])
    whole, notes = [], []
    for key, argument in [*enumerate(flags[0]), *flags[1].items()]:
        leaves = jax.tree.leaves(argument)
        if leaves and all(leaves):
            whole.append(key)
        elif any(leaves):
            name = f"argument {key + 1}" if isinstance(key, int) else f"`{key}`"
            notes.append(
                f"The function is not jitted, and donates only a part of {name}. That is not counted, so the peak may "
                "be too high. Plan the jitted function inside it."
            )
    numbers, names = ([key for key in whole if isinstance(key, kind)] for kind in (int, str))
    return jax.jit(function, donate_argnums=numbers, donate_argnames=names), notes
