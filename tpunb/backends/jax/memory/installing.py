"""Installs the hooks that follow the devices' memory, on chips and in a simulation alike."""

from __future__ import annotations

import jax

from tpunb.backends.jax.hooks import compilations, launching
from tpunb.backends.jax.hooks.followers import Stage
from tpunb.backends.jax.memory import programs, simulated, transfers
from tpunb.process import hooks


def install(simulated_capacity: int) -> None:
    """Call it once JAX has started. The capacity is for devices that are CPUs."""
    if jax.default_backend() == "cpu" and compilations.install():
        hooks.JAX_SIMULATED_MEMORY.install(lambda patches: simulated.install(patches, simulated_capacity))
    hooks.JAX_TRANSFERS.install(transfers.install)
    if launching.install() and hooks.JAX_PROGRAM_MEMORY.install():
        launching.listen(Stage.CHECK, programs.follow, hooks.JAX_PROGRAM_MEMORY)
