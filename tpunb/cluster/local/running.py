"""Finds a Ray cluster that this machine is part of."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from tpunb.cluster.addresses import check_reachable
from tpunb.cluster.local.local_cluster import LocalCluster
from tpunb.model.errors import ConnectError


def running_ray() -> str | None:
    """Returns the address of the cluster that this machine joined with `tpunb up` or `ray start`, if it is still up."""
    if address := LocalCluster.brought_up().address:
        return address
    root = os.getenv("RAY_TMPDIR") or os.getenv("TMPDIR") or "/tmp"
    with contextlib.suppress(OSError, ConnectError):  # `ray start` never ran here, or its cluster has ended
        address = Path(root, "ray", "ray_current_cluster").read_text().strip()
        check_reachable(address)
        return address
    return None
