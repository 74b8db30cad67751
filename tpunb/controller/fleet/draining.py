"""Tells the workers when Ray drains one of their nodes, which is all the notice that a pod's processes get."""

from __future__ import annotations

import asyncio

from tpunb.cluster import reserve
from tpunb.controller.fleet.fleet import Fleet
from tpunb.process.background import log_errors
from tpunb.process.log import logger
from tpunb.protocol.hosts import NodeIsLeaving

_POLL_SECONDS = 0.5


async def watch_for_draining(fleet: Fleet) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if (reservation := fleet.reservation) and fleet.info and not reservation.is_leaving:
            with log_errors("asking Ray which nodes are draining"):
                needed = {reserve.own_node(), *(node.id for node in reservation.nodes)}
                if needed & await asyncio.to_thread(reserve.leaving_nodes) and reservation is fleet.reservation:
                    logger.warning("Ray is draining a node that this connection needs.")
                    reservation.is_leaving = True
                    fleet.tell_agents(NodeIsLeaving())
