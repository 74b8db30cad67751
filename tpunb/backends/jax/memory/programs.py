"""Claims room for each program's results and temporaries, before it is launched and before the guard votes on it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tpunb.backends.jax.capacity import sizes
from tpunb.backends.jax.hooks.followers import Follower, Needs, Results
from tpunb.backends.jax.memory.room import Need, room


class Footprint(NamedTuple):
    """What a program takes of each of its devices."""

    arguments: int
    results: int  # without those that take over a donated argument's memory
    temporary: int


def footprint(executable: Any) -> Footprint:
    def total(avals: Sequence[Any], shardings: Sequence[Any]) -> int:
        arrays = ((aval, sharding) for aval, sharding in zip(avals, shardings) if hasattr(aval, "dtype"))
        return sum(sizes.shard_bytes(aval.shape, aval.dtype, sharding) for aval, sharding in arrays)

    # The CPU's compiler counts what is in the host's memory among its arguments and results, so they are added here.
    compiled, stats = executable._unloaded_executable, executable.memory_analysis()
    results = total(compiled.output_avals, compiled.output_shardings) - stats.alias_size_in_bytes
    return Footprint(total(compiled.input_avals, compiled.input_shardings), max(results, 0), stats.temp_size_in_bytes)


def follow(executable: Any, call: Any) -> Follower | None:
    devices = [device for device in call._local_devices if device.platform == jax.default_backend()]
    if not devices:  # it runs on the CPUs beside the chips, or only on other hosts
        return None
    _, results, temporary = footprint(executable)
    name = re.sub(r"\W", "_", call.name).rstrip("_")  # as XLA names its modules
    need = Need.of(dict.fromkeys(devices, results), temporary, name)
    spans_hosts = len(executable._unloaded_executable.device_list) > len(devices)
    return _Claim(need, spans_hosts, call.in_handler.in_shardings)


class _Claim(Follower):
    needs = Needs.MOMENT

    def __init__(self, need: Need, spans_hosts: bool, shardings: Sequence[Any]) -> None:
        self._need, self._spans_hosts, self._shardings = need, spans_hosts, shardings

    def before(self, arguments: Sequence[Any]) -> None:
        room.claim(self._need, self._spans_hosts)

    def surround(self, arguments: Sequence[Any], launch: Callable[[], Results]) -> Results:
        """On this path, arguments such as NumPy's arrays are sent to the devices only after the vote."""
        need = self._need
        if self._spans_hosts and (sent := sum(map(_bytes_to_send, arguments, self._shardings))):
            need = Need.of({device: size + sent for device, size in need.kept.items()}, need.temporary, need.program)
        room.claim(need, self._spans_hosts)
        return launch()


def _bytes_to_send(argument: Any, sharding: Any) -> int:
    if type(argument) is not np.ndarray:
        return 0
    return sizes.shard_bytes(argument.shape, jax.dtypes.canonicalize_dtype(argument.dtype), sharding)
