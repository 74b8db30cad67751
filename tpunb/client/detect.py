"""Looks at this machine and its cluster, and reserves nothing."""

from __future__ import annotations

import sys

from tpunb.cluster.detect.environments import RayCluster
from tpunb.cluster.detect.placement import place
from tpunb.cluster.slices import FoundSlice
from tpunb.model.errors import TpunbError
from tpunb.views.detection import DetectionView


def detect(
    method: str | None = None,
    *,
    coordinator_address: str | None = None,
    process_count: int | None = None,
    process_id: int | None = None,
    local_process_id: int | None = None,
) -> DetectionView:
    """Says which kind of cluster this machine is in, why it is none of the others, and lists its slices.

    Args:
        method: The one environment to try, such as `"slurm"`. With None, each is tried in turn.
        coordinator_address: The address of process 0's host, in place of what is detected.
        process_count: The number of processes, in place of what is detected.
        process_id: This process's number, in place of what is detected.
        local_process_id: This process's number on its own host, in place of what is detected.

    Returns:
        A view with those five values as attributes, and with `rejected` and `slices`.

    Raises:
        TpunbError: There is no environment called `method`.

    Example:
        tpunb.detect().slices
    """
    found = place(method, coordinator_address, process_count, process_id, local_process_id)
    may_be_connected = "tpunb.client.connect" in sys.modules
    try:
        slices = _visible_slices(found.method) if may_be_connected or found.method == "ray" else []
    except TpunbError as error:
        return DetectionView(found, [], str(error))
    return DetectionView(found, slices, None)


def _visible_slices(method: str | None) -> list[FoundSlice]:
    # Imported late, as detecting on a laptop should take no time.
    from tpunb.client.connect import current_connection
    from tpunb.client.session.connector import ask_cluster
    from tpunb.protocol.notebook import ListSlices

    if connection := current_connection():
        return connection.tpu._session.remote.call(ListSlices())
    return ask_cluster(RayCluster.get_coordinator_address(), ListSlices()) if method == "ray" else []
