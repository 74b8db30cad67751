"""JAX's options and its present mesh. This module is the backend's `settings`."""

from __future__ import annotations

from typing import Any

import jax


def get_state() -> tuple[dict[str, Any], Any]:
    mesh = jax.sharding.get_mesh()
    return dict(jax.config.values), None if mesh.empty else mesh


def set_state(state: tuple[dict[str, Any], Any]) -> None:
    options, mesh = state
    for _ in range(2):  # one option may set others, as `jax_transfer_guard` does
        for name, present in jax.config.values.items():
            if options.get(name, present) != present:
                jax.config.update(name, options[name])
    jax.set_mesh(mesh)
