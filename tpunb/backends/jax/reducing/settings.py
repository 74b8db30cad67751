"""Keeps the user's settings of JAX from tpunb's own work on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from tpunb.arrays.reducing.stacks import real_dtype
from tpunb.arrays.reducing.tiling import MOST_VALUES


@contextlib.contextmanager
def plain_settings(data: Any) -> Iterator[None]:
    """They hold only for this thread. Types of 64 bits are on only if `data` has them, or its indices need them."""
    needs_64_bits = real_dtype(data.dtype, 4).itemsize == 8 or max(data.shape, default=0) + MOST_VALUES >= 2**31
    with (
        jax.set_mesh(None),
        jax.default_device(None if data.committed else next(iter(data.devices()))),  # JAX would move it to device 0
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
