"""Blobs: parcels too large for a message. This module names them and moves them; `blob_store.py` holds them.

A blob goes straight between the notebook and the agents, and never through the controller.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Address, join_address
from tpunb.transport.door import Door
from tpunb.transport.link import Link
from tpunb.transport.messages import Call
from tpunb.transport.serialization import Parcel
from tpunb.transport.vault import VaultLink

INLINE_BYTES = 256 * 1024  # a parcel up to this size travels inside its message
PUSHED = "pushed/"  # begins the owner of a blob that is kept for replays, and so outlives a restart
STALL_SECONDS = 60.0
_CHUNK_BYTES = 8 * 2**20
Dial = Callable[[Address], Link]


@dataclass(frozen=True)
class BlobId:
    """Stands for a parcel that waits in a blob store."""

    owner: str  # a blob lasts until it is taken, or until its owner is dropped
    key: str
    nbytes: int
    address: Address | None  # the store that has it; None if each receiver's own store has a copy

    @classmethod
    def create(cls, owner: str, parcel: Parcel, address: Address | None) -> BlobId:
        return cls(owner, uuid.uuid4().hex, parcel.nbytes, address)


Payload = Parcel | BlobId


@dataclass(frozen=True)
class Sizes:
    """Announces a parcel, whose raw bytes follow."""

    body: int
    buffers: list[int]
    sources: dict[str, list[str]]


@dataclass(frozen=True)
class PutBlob:
    """Has a store keep the parcel that follows, and pass it on. The store answers once all have it."""

    blob: BlobId
    onward: Sequence[Address] = ()


@dataclass(frozen=True)
class GetBlob(Call[Sizes]):
    blob: BlobId
    take: bool  # whether the store then forgets it


@dataclass(frozen=True)
class DropBlobs(Call[None]):
    """Drops the blobs whose owner begins with this text, also those that are still on their way."""

    owner: str


class TransferFailed(TpunbError):
    """A blob store didn't answer, or its connection broke."""

    def __init__(self, address: Address, cause: str) -> None:
        super().__init__(address, cause)
        self.address, self.cause = address, cause

    def __str__(self) -> str:
        return f"A transfer with {join_address(*self.address)} broke off ({self.cause})."


def send_parcel(link: Link, parcel: Parcel) -> None:
    parts = [memoryview(part) for part in (parcel.body, *parcel.buffers)]
    link.send(Sizes(parts[0].nbytes, [part.nbytes for part in parts[1:]], parcel.sources))
    for part in parts:
        # A socket's timeout covers one whole call, and only a stall should time out.
        for start in range(0, part.nbytes, _CHUNK_BYTES):
            link.sock.sendall(part[start : start + _CHUNK_BYTES])


def receive_parcel(link: Link, sizes: Sizes) -> Parcel:
    body = link.read(sizes.body)
    buffers = [np.empty(size, np.uint8) for size in sizes.buffers]
    for buffer in buffers:
        link.read_into(buffer.data)
    return Parcel(body, buffers, sizes.sources)


def _put(link: Link, order: PutBlob, parcel: Parcel) -> None:
    link.send(order)
    send_parcel(link, parcel)
    link.sock.settimeout(None)  # the stores further down the tree watch for their own stalls
    link.receive()


@contextlib.contextmanager
def _connected(dial: Dial, address: Address) -> Iterator[Link]:
    try:
        with contextlib.closing(dial(address)) as link:
            link.sock.settimeout(STALL_SECONDS)
            yield link
    except OSError as error:
        raise TransferFailed(address, "it doesn't answer" if isinstance(error, TimeoutError) else str(error)) from None


def deliver(dial: Dial, addresses: Sequence[Address], blob: BlobId, parcel: Parcel) -> None:
    """Leaves `parcel` in all these stores. The caller sends it once, and the stores pass it down a tree."""
    with _connected(dial, addresses[0]) as link:
        _put(link, PutBlob(blob, addresses[1:]), parcel)


def fetch(dial: Dial, blob: BlobId, take: bool, store: Address | None = None) -> Parcel:
    """Gets a blob from `store`, or else from the store that its id names."""
    address = store or blob.address
    assert address
    with _connected(dial, address) as link:
        return receive_parcel(link, link.call(GetBlob(blob, take)))


class LocalBlobs:
    """A worker's access to its own host's store, and through that to the stores of other hosts."""

    def __init__(self, door: Door, address: Address) -> None:
        self._door, self._address = door, address

    def _link(self) -> contextlib.closing[Link]:
        return contextlib.closing(Link(self._door.knock()))

    def share(self, parcel: Parcel, owner: str, inline_bytes: int = INLINE_BYTES) -> Payload:
        """What to put into a message for `parcel`: a copy if it is small, and otherwise the id of a new blob."""
        if parcel.nbytes <= inline_bytes:
            return parcel.copy()
        blob = BlobId.create(owner, parcel, self._address)
        with self._link() as link:
            _put(link, PutBlob(blob), parcel)
        return blob

    def open(self, payload: Payload, take: bool) -> Parcel:
        """The parcel that `payload` is, or stands for."""
        if isinstance(payload, Parcel):
            return payload
        with self._link() as link:
            return receive_parcel(link, link.call(GetBlob(payload, take)))

    def open_vault(self, series: str) -> VaultLink:
        return VaultLink(Link(self._door.knock()), series)

    def drop(self, owner: str) -> None:
        with self._link() as link:
            link.call(DropBlobs(owner))
