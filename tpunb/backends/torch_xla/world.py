"""This process's place among torch_xla's devices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr


@dataclass
class World:
    per_chip: bool = False
    rank: int = 0
    count: int = 1
    local_ids: tuple[int, ...] = ()  # tpunb's ids of this process's devices
    # Under SPMD, into how many separate meshes the slice falls. It is 1 on hardware.
    copies: int = 1
    widen: Any = None  # gives such a mesh the whole batch


world = World()


def global_mesh() -> Any:
    """The user's, or else one with all devices along `fsdp`."""
    if xs.get_global_mesh() is None:
        count = xr.global_runtime_device_count()
        xs.set_global_mesh(xs.Mesh(np.arange(count), (count,), ("fsdp",)))
    return xs.get_global_mesh()
