"""The blocking end of a connection between two of tpunb's processes. `peer.py` has the asyncio end."""

from __future__ import annotations

import contextlib
import pickle
import resource
import socket
import ssl
from typing import Any, NamedTuple, TypeVar

from tpunb.model.hosts import Address
from tpunb.transport.identity import Identity
from tpunb.transport.messages import HEADER, Call, FrameKind, encode, frame

HANDSHAKE_SECONDS = 10.0
# For a listener that all ranks may call at once. Each handshake costs it a few milliseconds.
CROWDED_HANDSHAKE_SECONDS = 120.0
Result = TypeVar("Result")


class Frame(NamedTuple):
    kind: FrameKind
    token: int
    body: bytearray


def tune(sock: socket.socket) -> None:
    """Has a TCP socket send small messages at once, and notice a vanished peer in about a minute."""
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def allow_many_sockets() -> None:
    """Raises this process's limit on open files as far as it may."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # some systems refuse even their own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def listen(ip: str) -> socket.socket:
    """A socket that listens on a free port of this address."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    listener = socket.create_server((ip, 0), family=family, backlog=4096)
    listener.settimeout(None)
    return listener


class Link:
    """Carries pickled messages, for one thread at a time.

    A link over the network comes from `dial` or `admit`, which set up TLS before any message is read. The constructor
    alone is for a socket that only a process and its own child can reach.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        sock.settimeout(None)  # whatever default the user has set, here or in the process that made the socket
        tune(sock)

    @classmethod
    def dial(cls, address: Address, identity: Identity, is_crowded: bool = False) -> Link:
        """Connects to a listener. With `is_crowded`, it allows for all other ranks calling at the same time."""
        sock = socket.create_connection(address, HANDSHAKE_SECONDS)
        return cls._shake_hands(sock, identity.caller, CROWDED_HANDSHAKE_SECONDS if is_crowded else HANDSHAKE_SECONDS)

    @classmethod
    def secure(cls, sock: socket.socket, identity: Identity) -> Link:
        """Makes the caller's half of the TLS handshake on a connected socket."""
        return cls._shake_hands(sock, identity.caller, HANDSHAKE_SECONDS)

    @classmethod
    def admit(cls, sock: socket.socket, identity: Identity) -> Link:
        """Makes the listener's half of the TLS handshake on an accepted socket."""
        return cls._shake_hands(sock, identity.listener, CROWDED_HANDSHAKE_SECONDS)

    @classmethod
    def _shake_hands(cls, sock: socket.socket, context: ssl.SSLContext, seconds: float) -> Link:
        is_listener = context.protocol == ssl.PROTOCOL_TLS_SERVER
        with sock:  # TLS takes the descriptor over, so this closes only one that it didn't get to
            tune(sock)
            sock.settimeout(seconds)
            secured = context.wrap_socket(sock, server_side=is_listener, do_handshake_on_connect=False)
        try:
            secured.do_handshake()
        except ssl.SSLCertVerificationError:
            secured.close()
            raise ConnectionRefusedError("the other end doesn't know this connection's secret") from None
        except BaseException:
            secured.close()
            raise
        return cls(secured)

    def send(self, message: object, kind: FrameKind = FrameKind.ONE_WAY, token: int = 0) -> None:
        self.sock.sendall(frame(kind, token, encode(message)))

    def receive(self) -> Any:
        """The next message. If the other end has sent an error, that is raised."""
        kind, _, body = self.receive_frame()
        if kind is FrameKind.ERROR:
            raise pickle.loads(body)
        return pickle.loads(body)

    def call(self, call: Call[Result]) -> Result:
        """Sends `call`, and waits for its result. After any error but a TpunbError, the link must be closed."""
        self.send(call, FrameKind.CALL)
        return self.receive()

    def receive_frame(self) -> Frame:
        kind, token, size = HEADER.unpack(self.read(HEADER.size))
        return Frame(FrameKind(kind), token, self.read(size))

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data))
        return data

    def read_into(self, buffer: memoryview) -> None:
        """Fills `buffer`. Nothing beyond it is read, so `select` on a plain socket shows whether more has come."""
        while buffer:
            count = self.sock.recv_into(buffer, min(buffer.nbytes, 2**30))
            if not count:
                raise ConnectionError("the connection was closed")
            buffer = buffer[count:]

    def read_some(self) -> bytes:
        return self.sock.recv(4 * 2**20)

    def hang_up(self) -> None:
        """Wakes the thread that is waiting on this link, with an error. Any thread may call this."""
        with contextlib.suppress(OSError):  # it is closed already
            socket.socket.shutdown(self.sock, socket.SHUT_RDWR)  # not TLS's own, which isn't safe across threads

    def close(self) -> None:
        self.sock.close()
