"""Lets two calls pass that are right on one host, and that JAX refuses here for no reason of the user's."""

from __future__ import annotations

import sys
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tpunb.backends.jax import arrays
from tpunb.model.units import count_of
from tpunb.process import hooks

NOT_THE_SAME = "passed to device_put is not the same on each process"


def install() -> None:
    hooks.JAX_EQUAL_VALUES.install(lambda own: own.wrap(multihost_utils, "assert_equal", _assert_equal))
    hooks.JAX_CPU_COUNT.install(lambda own: own.wrap(jax.config, "update", _update_config))


def _assert_equal(original: Any, in_tree: Any, fail_message: str = "") -> None:
    """For `device_put`, JAX compares the gathered 32-bit values with this host's 64-bit ones, and NaN with NaN."""
    if NOT_THE_SAME not in fail_message or (arrays.is_array(in_tree) and not in_tree.is_fully_addressable):
        return original(in_tree, fail_message)
    gathered = multihost_utils.process_allgather(in_tree, tiled=True)
    first, *others = gathered.reshape(jax.process_count(), *np.shape(in_tree))
    for rank, other in enumerate(others, 1):
        if (differs := (first != other) & ((first == first) | (other == other))).any():
            index = np.unravel_index(differs.argmax(), differs.shape)
            where = f" at {list(map(int, index))}" if index else ""
            raise AssertionError(
                f"{type(in_tree)} {NOT_THE_SAME}. Host 0 has {first[index]!s}{where}, and host {rank} has "
                f"{other[index]!s}."
            )


def _update_config(update: Any, name: str, val: Any) -> None:
    if name != "jax_num_cpu_devices" or val == jax.config.jax_num_cpu_devices:
        return update(name, val)
    devices = f"{count_of(jax.device_count(), 'device')} on {count_of(jax.process_count(), 'host')}"
    sys.stderr.write(f"Note: jax_num_cpu_devices has no effect here. The program runs on the slice's {devices}.\n")
