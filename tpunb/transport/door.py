"""Lets a process open any number of sockets to its parent or its child, with no port or file that others could use."""

from __future__ import annotations

import socket

from tpunb.process.log import logger

_OPEN_SECONDS = 60.0


class Door:
    """One end of a socket pair that carries new sockets. One process knocks, and the other accepts."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        sock.settimeout(None)  # whatever default the user has set

    @classmethod
    def inherited(cls, descriptor: int) -> Door:
        sock = socket.socket(fileno=descriptor)
        sock.set_inheritable(False)
        return cls(sock)

    def knock(self) -> socket.socket:
        """A new socket, whose other end comes out of the other process's `accept`. Any thread may call this."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                socket.send_fds(self._sock, [b"."], [theirs.fileno()])
                ours.settimeout(_OPEN_SECONDS)
                ours.recv(1)  # macOS may lose a descriptor that is closed before it has arrived
        except BaseException:
            ours.close()
            raise
        ours.settimeout(None)
        return ours

    def accept(self) -> socket.socket | None:
        """Waits for the next knock. None means that the other process has closed its end."""
        while True:
            knock, descriptors, _, _ = socket.recv_fds(self._sock, 1, 1)
            if not knock:
                return None
            if not descriptors:
                logger.error("Can't accept a socket, as this process has too many open files.")
                continue
            sock = socket.socket(fileno=descriptors[0])
            try:
                sock.send(b".")
                return sock
            except OSError:  # the caller was interrupted, and has gone
                sock.close()

    def close(self) -> None:
        self._sock.close()
