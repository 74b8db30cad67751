"""Moves operations and results that are too large for a message, to and from the hosts' blob stores."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tpunb.client.session.remote import Remote
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Host, SliceInfo, name_ranks
from tpunb.protocol.notebook import CheckHosts
from tpunb.transport import blobs
from tpunb.transport.blobs import BlobId, Payload, TransferFailed
from tpunb.transport.serialization import Parcel

# Downloads run ahead of their reader within both limits. So many small ones overlap, and large ones go one at a time.
_AHEAD_BYTES = 32 * 2**20
_AHEAD_COUNT = 16


def upload(remote: Remote, info: SliceInfo, hosts: Iterable[Host], parcel: Parcel, owner: str) -> BlobId:
    """Leaves `parcel` in the stores of these hosts."""
    blob = BlobId.create(owner, parcel, address=None)
    with _explained(remote, info):
        blobs.deliver(remote.dial, [(host.address, host.bulk_port) for host in hosts], blob, parcel)
    return blob


def download(remote: Remote, info: SliceInfo, payloads: Iterable[Payload | None]) -> Iterator[Parcel | None]:
    """Gives the parcel of each payload, in order."""
    waiting, started = deque(payloads), deque[tuple[int, Future[Parcel]]]()
    to_fetch = deque(payload for payload in waiting if isinstance(payload, BlobId))
    if not to_fetch:
        yield from (payload for payload in waiting if not isinstance(payload, BlobId))
        return
    pool = ThreadPoolExecutor(_AHEAD_COUNT, "tpunb-download")
    try:
        for payload in waiting:
            if not isinstance(payload, BlobId):
                yield payload
                continue
            while to_fetch and (not started or _has_room(started, to_fetch[0])):
                blob = to_fetch.popleft()
                started.append((blob.nbytes, pool.submit(blobs.fetch, remote.dial, blob, take=True)))
            with _explained(remote, info):
                yield started.popleft()[1].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _has_room(started: deque[tuple[int, Future[Parcel]]], blob: BlobId) -> bool:
    return len(started) < _AHEAD_COUNT and blob.nbytes + sum(size for size, _ in started) <= _AHEAD_BYTES


@contextlib.contextmanager
def _explained(remote: Remote, info: SliceInfo) -> Iterator[None]:
    try:
        yield
    except TransferFailed as failure:
        remote.call(CheckHosts())  # a lost host is the better explanation
        ranks = [host.rank for host in info.hosts if (host.address, host.bulk_port) == failure.address]
        raise TpunbError(
            f"The transfer with {name_ranks(ranks) if ranks else 'a host'} broke off ({failure.cause}). "
            "%tpu_status shows whether every host is well; then try again."
        ) from None
