"""Looks at this machine and its cluster, and reserves nothing."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any

from tpunb.cluster.detect.environments import RayCluster
from tpunb.cluster.detect.placement import place
from tpunb.model.errors import TpunbError
from tpunb.model.options import ConnectOptions
from tpunb.views.detection import DetectionView


def ask_cluster(address: str | None, method: str, *args: Any) -> Any:
    """Through the present connection if `address` is None, and otherwise through a controller made for the question."""
    # Imported late, as detecting on a laptop should take no time.
    from tpunb.client.display.progress import Progress
    from tpunb.client.session.connector import Connector

    if address is None:
        return _connections().current()._session.remote.call(method, *args, patience=120, at_once=False)
    with contextlib.ExitStack() as undo:
        undo.callback((progress := Progress("Looking at the cluster")).clear)
        session, _, _ = Connector(ConnectOptions(), False, progress, undo).attach(address, None)
        progress.stage("Asking the cluster")
        return session.remote.call(method, *args, patience=120, at_once=False)


def _connections() -> Any:
    return importlib.import_module("tpunb.client.connect")


def detect(
    method: str | None = None,
    *,
    coordinator_address: str | None = None,
    process_count: int | None = None,
    process_id: int | None = None,
    local_process_id: int | None = None,
) -> DetectionView:
    """Says which environment this is, why it is none of the others, and which slices are in sight."""
    found = place(method, coordinator_address, process_count, process_id, local_process_id)
    slices, trouble = [], None
    try:
        if "tpunb.client.connect" in sys.modules and _connections().current_place():
            slices = ask_cluster(None, "slices")
        elif found.method == "ray":
            slices = ask_cluster(RayCluster.get_coordinator_address(), "slices")
    except TpunbError as error:
        trouble = str(error)
    return DetectionView(found, slices, trouble)
