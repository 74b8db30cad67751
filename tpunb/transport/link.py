"""A blocking connection that carries pickled messages once both ends have proved a shared secret."""

from __future__ import annotations

import hmac
import os
import pickle
import socket
import struct
from typing import Any

from tpunb.model.hosts import Address

HEADER = struct.Struct("!Q")
NONCE_BYTES = PROOF_BYTES = 32
HANDSHAKE_SECONDS = 10.0


def prove(secret: bytes, role: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, role + nonce, "sha256")


def encode(message: Any) -> bytes:
    body = pickle.dumps(message, protocol=5)
    return HEADER.pack(len(body)) + body


def tune(sock: Any) -> None:
    """Sends small messages at once, and notices a vanished peer in about a minute."""
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


class Link:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._reader = sock.makefile("rb")
        tune(sock)

    @classmethod
    def dial(cls, address: Address, secret: bytes, tunnel: str | None = None) -> Link:
        """Connects to `address`, directly or through the tunnel at that Unix socket."""
        if tunnel is None:
            link = cls(socket.create_connection(address, HANDSHAKE_SECONDS))
        else:
            link = cls(socket.socket(socket.AF_UNIX))
        try:
            if tunnel is not None:
                link.sock.settimeout(HANDSHAKE_SECONDS)
                link.sock.connect(tunnel)
                link.send(address)
            nonce = os.urandom(NONCE_BYTES)
            link.sock.sendall(prove(secret, b"caller", link.read(NONCE_BYTES)) + nonce)
            if not hmac.compare_digest(link.read(PROOF_BYTES), prove(secret, b"listener", nonce)):
                raise ConnectionError("the other end doesn't know this connection's secret")
        except BaseException:
            link.close()
            raise
        link.sock.settimeout(None)
        return link

    def admit(self, secret: bytes) -> None:
        """The listener's half of the handshake."""
        self.sock.settimeout(HANDSHAKE_SECONDS)
        nonce = os.urandom(NONCE_BYTES)
        self.sock.sendall(nonce)
        proof, theirs = self.read(PROOF_BYTES), self.read(NONCE_BYTES)
        if not hmac.compare_digest(proof, prove(secret, b"caller", nonce)):
            raise ConnectionError("the caller doesn't know this connection's secret")
        self.sock.sendall(prove(secret, b"listener", theirs))
        self.sock.settimeout(None)

    def send(self, message: Any) -> None:
        self.sock.sendall(encode(message))

    def receive(self) -> Any:
        (size,) = HEADER.unpack(self.read(HEADER.size))
        return pickle.loads(self.read(size))

    def read(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) != size:
            raise ConnectionError("the connection was closed")
        return data

    def read_some(self) -> bytes:
        return self._reader.read1(4 * 2**20)

    def read_into(self, buffer: memoryview) -> None:
        if self._reader.readinto(buffer) != buffer.nbytes:
            raise ConnectionError("the connection was closed")

    def close(self) -> None:
        self._reader.close()
        self.sock.close()
