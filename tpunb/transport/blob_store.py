"""Holds blobs in memory, and serves them to the notebook, to other stores and to its own host's worker.

Each agent has a store. So a transfer doesn't depend on a worker that is busy or stopped, and a blob can outlive one.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Address
from tpunb.process.background import start_thread
from tpunb.process.log import logger
from tpunb.transport import blobs
from tpunb.transport.blobs import BlobId, DropBlobs, GetBlob, PutBlob
from tpunb.transport.door import Door
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link, listen
from tpunb.transport.messages import FrameKind, as_sendable
from tpunb.transport.serialization import Parcel
from tpunb.transport.vault import OpenVault, Vault

_BRANCHES = 3  # how many stores each store passes a blob on to
_REMEMBERED_DROPS = 256


class BlobStore:
    """Any thread may use a store. It serves each caller on a thread of its own."""

    def __init__(self, ip: str, identity: Identity) -> None:
        self.vault = Vault()  # which its worker reaches through the same door
        self._identity = identity
        self._parcels: dict[BlobId, Parcel] = {}
        self._dropped_owners: deque[str] = deque(maxlen=_REMEMBERED_DROPS)
        self._lock = threading.Lock()
        self._listener = listen(ip)
        self.address: Address = ip, self._listener.getsockname()[1]
        start_thread("blobs", self._accept_remote_callers)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(blob.nbytes for blob in self._parcels)

    def open_door(self) -> socket.socket:
        """A socket from which a worker can make its `Door` to this store."""
        ours, theirs = socket.socketpair()
        start_thread("blobs", self._accept_local_callers, Door(ours))
        return theirs

    def offer(self, owner: str, parcel: Parcel) -> BlobId:
        """Keeps a parcel of this process's own, until it is taken."""
        blob = BlobId.create(owner, parcel, self.address)
        self._keep(blob, parcel)
        return blob

    def drop(self, owner: str) -> None:
        """Drops the blobs whose owner begins with `owner`, and those of it that arrive later."""
        with self._lock:
            self._dropped_owners.append(owner)
            self._parcels = {blob: parcel for blob, parcel in self._parcels.items() if not blob.owner.startswith(owner)}

    def clear(self) -> None:
        """Drops what was for or from a worker that has ended."""
        with self._lock:
            self._parcels = {blob: one for blob, one in self._parcels.items() if blob.owner.startswith(blobs.PUSHED)}
        self.vault.drop_unfinished()

    def _keep(self, blob: BlobId, parcel: Parcel) -> None:
        with self._lock:
            if not blob.owner.startswith(tuple(self._dropped_owners)):
                self._parcels[blob] = parcel

    def _find(self, blob: BlobId, take: bool) -> Parcel:
        if blob.address not in (None, self.address):
            return blobs.fetch(lambda address: Link.dial(address, self._identity, is_crowded=True), blob, take)
        with self._lock:
            if blob not in self._parcels:
                raise TpunbError("The data is no longer on its host, as its sender has stopped. Send it again.")
            return self._parcels.pop(blob) if take else self._parcels[blob]

    def _dial(self, address: Address) -> Link:
        return Link.dial(address, self._identity)

    def _accept_remote_callers(self) -> None:
        while True:
            try:
                start_thread("blobs", self._admit, self._listener.accept()[0])
            except OSError:  # such as having too many open files
                logger.exception("Can't accept a caller.")
                time.sleep(1)

    def _accept_local_callers(self, door: Door) -> None:
        with contextlib.closing(door):
            while sock := door.accept():
                start_thread("blobs", self._serve, Link(sock))

    def _admit(self, sock: socket.socket) -> None:
        try:
            link = Link.admit(sock, self._identity)
        except OSError as error:
            return logger.warning("Refused a caller: %s", error)
        self._serve(link)

    def _serve(self, link: Link) -> None:
        with contextlib.closing(link):
            try:
                self._obey(link)
            except OSError as error:
                logger.info("A transfer broke off: %s", error)
            except Exception as error:
                link.send(as_sendable(error), FrameKind.ERROR)

    def _obey(self, link: Link) -> None:
        match link.receive():
            case PutBlob(blob, onward):
                parcel = blobs.receive_parcel(link, link.receive())
                self._keep(blob, parcel)
                self._pass_on(onward, blob, parcel)
                link.send(None)
            case GetBlob(blob, take):
                blobs.send_parcel(link, self._find(blob, take))
            case OpenVault():
                with contextlib.suppress(ConnectionError):  # which is how the worker ends its visit
                    self.vault.serve(link)
            case DropBlobs(owner):
                self.drop(owner)
                link.send(None)

    def _pass_on(self, addresses: Sequence[Address], blob: BlobId, parcel: Parcel) -> None:
        branches = [addresses[start::_BRANCHES] for start in range(min(_BRANCHES, len(addresses)))]
        with ThreadPoolExecutor(_BRANCHES, "tpunb-blobs") as pool:
            list(pool.map(lambda branch: blobs.deliver(self._dial, branch, blob, parcel), branches))
