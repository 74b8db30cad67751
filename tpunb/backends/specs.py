"""The backends that this release has. Nothing here imports a framework."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from tpunb.backends.base import Backend
from tpunb.model.errors import ConnectError
from tpunb.process.entry_points import EntryPoint


@dataclass(frozen=True)
class BackendSpec:
    """What the notebook and the controller must know of a backend without loading it."""

    name: str  # as --backend takes it
    create: EntryPoint  # gives the Backend
    distribution: str  # the package whose version must be the same on all hosts
    extra: str  # the extra of tpunb that installs the package
    debug_variable: str  # the environment variable that --debug sets
    allows_per_chip: bool

    def load(self) -> Backend:
        try:
            return self.create.load()()
        except ModuleNotFoundError as error:
            raise ConnectError(
                f"{sys.executable} has no module {error.name!r}. Install tpunb[{self.extra}] there, or choose another "
                "interpreter with --python."
            ) from None


JAX = BackendSpec(
    name="jax",
    create=EntryPoint("tpunb.backends.jax.backend", "JaxBackend"),
    distribution="jax",
    extra="tpu",
    debug_variable="JAX_LOG_COMPILES",
    allows_per_chip=False,
)
TORCH_XLA = BackendSpec(
    name="torch_xla",
    create=EntryPoint("tpunb.backends.torch_xla.loading", "create"),
    distribution="torch_xla",
    extra="torch",
    debug_variable="PT_XLA_DEBUG",
    allows_per_chip=True,
)
BACKENDS = {spec.name: spec for spec in (JAX, TORCH_XLA)}

# Plans are compiled with JAX, also where there is no connection and so no backend.
PLAN_TARGET = EntryPoint("tpunb.backends.jax.planning.target", "Target")
PACK_PLAN_VARIABLES = EntryPoint("tpunb.backends.jax.planning.pickling", "carry")


def find_backend(name: str, per_chip: bool = False) -> BackendSpec:
    if name not in BACKENDS:
        raise ConnectError(f"There is no backend {name!r}. This release has: {', '.join(BACKENDS)}.")
    if per_chip and not BACKENDS[name].allows_per_chip:
        raise ConnectError(f"{name} runs one process per host. Use --per-chip with --backend torch_xla.")
    return BACKENDS[name]
