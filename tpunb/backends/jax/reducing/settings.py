"""Keeps the user's settings of JAX from tpunb's own work on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def plain_settings(needs_64_bits: bool) -> Iterator[None]:
    """They hold only for this thread."""
    with (
        jax.set_mesh(None),
        jax.enable_x64(needs_64_bits),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.log_compiles(False),
        jax.explain_cache_misses(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
