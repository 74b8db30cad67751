"""Bulk data, which goes straight between the notebook and the workers."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Address
from tpunb.transport.link import Link
from tpunb.transport.serialization import Claim, Parcel

STALL_SECONDS = 60.0
UNCLAIMED_SECONDS = 600.0
_CHUNK = 8 * 2**20
Dial = Callable[[Address], Link]


def _send(link: Link, parcel: Parcel) -> None:
    parts = [memoryview(part) for part in (parcel.body, *parcel.buffers)]
    link.send(([part.nbytes for part in parts], parcel.sources))
    for part in parts:
        # A socket's timeout covers one whole call, and only a stall should time out.
        for start in range(0, part.nbytes, _CHUNK):
            link.sock.sendall(part[start : start + _CHUNK])


def _receive(link: Link) -> Parcel:
    (body_size, *sizes), sources = link.receive()
    body = link.read(body_size)
    buffers = [np.empty(size, np.uint8) for size in sizes]
    for buffer in buffers:
        link.read_into(buffer.data)
    return Parcel(body, buffers, sources)


def deliver(dial: Dial, addresses: Sequence[Address], claim: Claim, parcel: Parcel) -> None:
    """Leaves `parcel` in every depot. The caller sends it once, and the depots pass it down a tree."""
    with contextlib.closing(dial(addresses[0])) as link:
        link.sock.settimeout(STALL_SECONDS)
        link.send(("put", claim, addresses[1:]))
        _send(link, parcel)
        link.sock.settimeout(None)
        if problem := link.receive():
            raise ConnectionError(problem)


def collect(dial: Dial, address: Address, claim: Claim) -> Parcel:
    with contextlib.closing(dial(address)) as link:
        link.sock.settimeout(STALL_SECONDS)
        link.send(("get", claim, ()))
        return _receive(link)


def discard(dial: Dial, address: Address, claim: Claim) -> None:
    with contextlib.suppress(OSError), contextlib.closing(dial(address)) as link:
        link.send(("drop", claim, ()))


class Depot:
    """Holds a worker's parcels until they are claimed, and serves them from threads of its own."""

    def __init__(self, ip: str, secret: bytes) -> None:
        self._secret = secret
        self._parcels: dict[Claim, tuple[float, Parcel]] = {}
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self._listener = socket.create_server((ip, 0), family=family)
        self._listener.settimeout(UNCLAIMED_SECONDS / 10)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._listen, name="tpunb-depot", daemon=True).start()

    def keep(self, parcel: Parcel, claim: Claim | None = None) -> Claim:
        claim = claim or Claim(uuid.uuid4().hex)
        self._parcels[claim] = time.monotonic(), parcel
        return claim

    def take(self, claim: Claim) -> Parcel:
        if claim not in self._parcels:
            raise TpunbError(f"The data waited over {UNCLAIMED_SECONDS:.0f} s and was dropped. Send it again.")
        return self._parcels.pop(claim)[1]

    def _listen(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                link = Link(self._listener.accept()[0])
                threading.Thread(target=self._serve, args=(link,), name="tpunb-depot", daemon=True).start()
            for claim, (since, _) in list(self._parcels.items()):
                if time.monotonic() - since > UNCLAIMED_SECONDS:
                    self._parcels.pop(claim, None)

    def _serve(self, link: Link) -> None:
        with contextlib.suppress(OSError, TpunbError), contextlib.closing(link):
            link.admit(self._secret)
            action, claim, onward = link.receive()
            if action == "put":
                parcel = _receive(link)
                self.keep(parcel, claim)
                link.send(self._pass_on(onward, claim, parcel))
            elif action == "get":
                _send(link, self.take(claim))
            else:
                self.take(claim)

    def _pass_on(self, addresses: Sequence[Address], claim: Claim, parcel: Parcel) -> str | None:
        def dial(address: Address) -> Link:
            return Link.dial(address, self._secret)

        branches = [branch for start in range(3) if (branch := addresses[start::3])]
        try:
            with ThreadPoolExecutor(3, "tpunb-depot") as pool:
                list(pool.map(lambda branch: deliver(dial, branch, claim, parcel), branches))
        except OSError as error:
            return str(error)
        return None
