"""Waits for slices that match, and reserves them."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Callable

from tpunb.cluster import reserve
from tpunb.cluster.autoscaling import Demand, demand_for
from tpunb.cluster.slices import choose_slices, describe_unknown_types
from tpunb.model.errors import ConnectError
from tpunb.model.options import ConnectOptions

FIND_SECONDS = 10.0
REPLACE_SECONDS = 60.0
AUTOSCALE_SECONDS = 900.0
RETRY_SECONDS = 1800.0  # a preempted slice takes minutes to come back, and nobody may be watching
_DEMAND_SECONDS = 30.0


async def _try(options: ConnectOptions) -> reserve.Reservation:
    reservation = reserve.Reservation(choose_slices(await asyncio.to_thread(reserve.visible_slices), options))
    with contextlib.ExitStack() as undo:
        undo.callback(reservation.release)
        if not await asyncio.to_thread(reservation.wait, 3):
            name = reservation.slices[0].name
            raise ConnectError(f"Slice {name} was taken or lost a host while it was being reserved. Try again.")
        undo.pop_all()
    return reservation


async def _ask_autoscaler(demand: Demand, seconds: float) -> None:
    """Shows the demand until it is met or the nodes have changed. It is withdrawn then, or it would hold them."""
    before, deadline = await asyncio.to_thread(reserve.visible_slices), time.monotonic() + seconds
    with demand.shown() as group:
        while time.monotonic() < deadline and await asyncio.to_thread(reserve.visible_slices) == before:
            if await asyncio.to_thread(group.wait, 1):
                return


async def find_and_reserve(
    options: ConnectOptions, seconds: float, progress: Callable[[str], None]
) -> reserve.Reservation:
    """Reserves slices that match, waiting for `seconds` or longer if an autoscaler may add them."""
    demand = None
    if options.type and options.slice is None:
        demand = await asyncio.to_thread(demand_for, options.type, options.num_slices)
    seconds = options.timeout or (max(seconds, AUTOSCALE_SECONDS) if demand else seconds)
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await _try(options)
        except ConnectError as error:
            if time.monotonic() > deadline:
                hints = describe_unknown_types(await asyncio.to_thread(reserve.usable_nodes))
                hints += [demand.requirement] if demand else []
                raise type(error)("\n".join([f"{error} (Waited {seconds:g} s.)", *hints])) from None
            first_clause = re.split(r"\. |: no node", str(error))[0]
            news = f"{first_clause}; waiting up to {seconds:g} s"
        progress(f"{news} for the autoscaler" if demand else news)
        if demand:
            await _ask_autoscaler(demand, min(_DEMAND_SECONDS, deadline - time.monotonic()))
        await asyncio.sleep(0.3)
