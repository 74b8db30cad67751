"""This process's place among torch_xla's devices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr


@dataclass
class World:
    """The mode of the connection and this process's place in it. The backend fills it in when it starts."""

    per_chip: bool = False
    rank: int = 0
    count: int = 1
    local_ids: tuple[int, ...] = ()  # tpunb's ids of this process's devices
    # The number of separate SPMD meshes in the slice: 1 on hardware, and one per host in a simulation.
    copies: int = 1
    widen: Any = None  # in a simulation, a function that gathers all hosts' rows of a batch


world = World()


def global_mesh() -> Any:
    """Returns the global mesh. If the user has set none, it sets one that has all devices along the axis `fsdp`."""
    if xs.get_global_mesh() is None:
        count = xr.global_runtime_device_count()
        xs.set_global_mesh(xs.Mesh(np.arange(count), (count,), ("fsdp",)))
    return xs.get_global_mesh()
