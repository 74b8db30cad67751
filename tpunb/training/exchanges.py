"""Exchanges of Python values between ranks. Each is a vote, so a rank that skips one causes an error and no hang."""

from __future__ import annotations

import uuid
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tpunb.guard.votes import Exchange, ExchangeKind
from tpunb.process.frames import call_site
from tpunb.runtime.context import Runtime, require_runtime
from tpunb.transport.blobs import INLINE_BYTES, BlobId, Payload
from tpunb.transport.serialization import Parcel, pack, unpack

# About the most that one exchange passes through the controller. Larger values go from host to host, as blobs.
_THROUGH_CONTROLLER_BYTES = 2**20
_ALWAYS_INLINE_BYTES = 16 * 1024  # below this, a connection costs more than the bytes
_FETCHES_AT_ONCE = 8


def _meet(kind: ExchangeKind, what: str, value: Any) -> Any:
    runtime = require_runtime(what)
    state = runtime.own_thread(what)
    site = call_site() if state.is_guarded else ()
    vote = Exchange(
        None, site, f"tpunb.{what}", kind, value, steps_begun=state.steps_begun, preempted=state.is_preempted
    )
    return runtime.guard.agree(state, vote).values


def tally(what: str, value: Hashable) -> dict[Any, int]:
    """The distinct values among the ranks, each with the first rank that gave it.

    `what` names the call that the user made. `value` must be small, and made of Python's own types.
    """
    return _meet(ExchangeKind.TALLY, what, value)


def gather(what: str, value: Any, src: int | None = None, kind: ExchangeKind = ExchangeKind.GATHER) -> list[Any]:
    """The values of all ranks, in their order. With `src`, only that rank gives its value."""
    runtime = require_runtime(what)
    runtime.share_classes(runtime.own_thread(what))
    owner, givers = f"exchange/{uuid.uuid4().hex}", len(runtime.hosts) if src is None else 1
    inline_bytes = min(INLINE_BYTES, max(_ALWAYS_INLINE_BYTES, _THROUGH_CONTROLLER_BYTES // givers))
    ours = None
    if src in (None, runtime.rank):
        ours = runtime.blobs.share(pack(value, f"the argument of {what}"), owner, inline_bytes)
    try:
        everyones: list[Payload] = _meet(kind, what, ours)
        parcels = _open_all(runtime, everyones)
        # A blob must stay until all have fetched it. In a COLLECT, most ranks can't tell whether there are any.
        if kind is ExchangeKind.COLLECT or any(isinstance(payload, BlobId) for payload in everyones):
            tally(what, None)
    finally:
        if isinstance(ours, BlobId):
            runtime.blobs.drop(owner)
    return [unpack(parcel, f"the result of {what}") for parcel in parcels]


def _open_all(runtime: Runtime, payloads: list[Payload]) -> list[Parcel]:
    """The parcel of each payload.

    Each rank begins with its own place in the list, so that not all ask one host first.
    """
    blobs = [
        payload for payload in (*payloads[runtime.rank :], *payloads[: runtime.rank]) if isinstance(payload, BlobId)
    ]
    fetched: dict[BlobId, Parcel] = {}
    if blobs:
        pool = ThreadPoolExecutor(_FETCHES_AT_ONCE, "tpunb-blobs")
        try:
            fetched = dict(zip(blobs, pool.map(lambda blob: runtime.blobs.open(blob, take=False), blobs)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # an interrupt must not wait for them
    return [fetched[payload] if isinstance(payload, BlobId) else payload for payload in payloads]


class Peers:
    """Plain exchanges for tpunb's own use, under the name of the call that the user made."""

    def __init__(self, what: str) -> None:
        runtime, self._what = require_runtime(what), what
        self.rank, self.count, self.note = runtime.rank, len(runtime.hosts), runtime.note

    def all_gather(self, value: Any) -> list[Any]:
        return gather(self._what, value)

    def tally(self, value: Hashable) -> dict[Any, int]:
        return tally(self._what, value)

    def broadcast(self, value: Any) -> Any:
        return gather(self._what, value, src=0)[0]


def flush_together(what: str) -> None:
    """Under a lazy framework, has all ranks launch what they have recorded, so that each can then read its arrays."""
    if lazy := require_runtime(what).backend.lazy:
        tally(what, None)
        lazy.flush()
