"""The only importers of a framework, each behind `protocol.Backend`."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

from tpunb.model.errors import ConnectError

if TYPE_CHECKING:
    from tpunb.backends.protocol import Backend

BACKENDS = {"jax": "tpunb.backends.jax.backend", "torch_xla": "tpunb.backends.torch_xla.loading"}
DEBUG_VARIABLES = {"jax": "JAX_LOG_COMPILES", "torch_xla": "PT_XLA_DEBUG"}
_EXTRAS = {"jax": "tpu", "torch_xla": "torch"}


def check_backend(name: str, per_chip: bool) -> None:
    if name not in BACKENDS:
        raise ConnectError(f"There is no backend {name!r}. This release has: {', '.join(BACKENDS)}.")
    if per_chip and name == "jax":
        raise ConnectError("JAX runs one process a host. Use --per-chip with --backend torch_xla.")


def load_backend(name: str) -> Backend:
    try:
        return importlib.import_module(BACKENDS[name]).create()
    except ModuleNotFoundError as error:
        raise ConnectError(
            f"{sys.executable} has no module {error.name!r}. Install tpunb[{_EXTRAS[name]}] there, or choose another "
            "interpreter with --python."
        ) from None
