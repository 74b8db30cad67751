"""Waits for slices that match, and reserves them."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from tpunb.cluster import reserve
from tpunb.cluster.slices import choose_slices
from tpunb.model.errors import ConnectError
from tpunb.model.options import ConnectOptions

FIND_SECONDS = 10.0
REPLACE_SECONDS = 60.0
AUTOSCALE_SECONDS = 900.0
RETRY_SECONDS = 1800.0  # a preempted slice takes minutes to come back, and nobody may be watching
_DEMAND_SECONDS = 30.0


async def _try(wanted: ConnectOptions) -> reserve.Reservation:
    reservation = reserve.Reservation(choose_slices(await asyncio.to_thread(reserve.visible_slices), wanted))
    with contextlib.ExitStack() as undo:
        undo.callback(reservation.release)
        if not await asyncio.to_thread(reservation.wait, 3):
            name = reservation.slices[0].name
            raise ConnectError(f"Slice {name} was taken or lost a host while it was being reserved. Try again.")
        undo.pop_all()
    return reservation


async def _ask_autoscaler(wanted: ConnectOptions, seconds: float) -> None:
    """Returns when another node has joined. The demand must be withdrawn by then, as it would hold the new head."""
    assert wanted.type
    before, deadline = await asyncio.to_thread(reserve.visible_slices), time.monotonic() + seconds
    with reserve.demand(wanted.type, wanted.num_slices):
        while time.monotonic() < deadline and await asyncio.to_thread(reserve.visible_slices) == before:
            await asyncio.sleep(0.5)


async def find(wanted: ConnectOptions, seconds: float, progress: Callable[[str], None]) -> reserve.Reservation:
    scales = wanted.type is not None and wanted.slice is None and reserve.may_autoscale()
    seconds = wanted.timeout or max(seconds, AUTOSCALE_SECONDS * scales)
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await _try(wanted)
        except ConnectError as error:
            if time.monotonic() > deadline:
                raise type(error)(f"{error} (Waited {seconds:g} s.)") from None
            news = f"{str(error).partition('. ')[0].partition(': no node')[0]}; waiting up to {seconds:g} s"
        progress(news + " for the autoscaler" * scales)
        if scales:
            await _ask_autoscaler(wanted, min(_DEMAND_SECONDS, deadline - time.monotonic()))
        await asyncio.sleep(0.3)
