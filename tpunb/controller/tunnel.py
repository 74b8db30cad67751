"""The cluster's end of sockets that are carried over Ray calls, for notebooks behind `ray://`."""

from __future__ import annotations

import contextlib
import socket
import time
import uuid

from tpunb.model.hosts import Address
from tpunb.process.background import start_thread
from tpunb.transport.link import tune

POLL_SECONDS = 5.0
# Longer than Ray Client's 30 s of grace for a dropped network.
ABANDONED_SECONDS = 45.0
_CHUNK = 4 * 2**20


class Tunnels:
    """The open sockets, by key. Ray's threads call its methods, and may block in them."""

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}
        self._used_at: dict[str, float] = {}
        start_thread("tunnels", self._close_abandoned)

    def open(self, address: Address) -> str:
        key = uuid.uuid4().hex
        self._sockets[key] = sock = socket.create_connection(address, POLL_SECONDS)
        self._used_at[key] = time.monotonic()
        tune(sock)
        return key

    def write(self, key: str, data: bytes) -> None:
        self._sockets[key].sendall(data)

    def read(self, key: str) -> bytes | None:
        """The next bytes. It gives None if nothing came in time, and no bytes once the socket is closed."""
        try:
            sock = self._sockets[key]
            self._used_at[key] = time.monotonic()
            return sock.recv(_CHUNK)
        except TimeoutError:
            return None
        except (OSError, KeyError):
            return b""

    def close(self, key: str) -> None:
        self._used_at.pop(key, None)
        if sock := self._sockets.pop(key, None):
            with sock, contextlib.suppress(OSError):  # the other end has closed it first
                sock.shutdown(socket.SHUT_RDWR)

    def _close_abandoned(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            for key, used_at in list(self._used_at.items()):
                if time.monotonic() - used_at > ABANDONED_SECONDS:
                    self.close(key)
