"""The asyncio end of a connection: calls, results and one-way messages, in both directions at once.

It drives its socket itself because asyncio's TLS layer doubles the cost of a message and keeps 256 KiB for each socket,
and a controller has two sockets per rank.
"""

from __future__ import annotations

import asyncio
import itertools
import pickle
import socket
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tpunb.process.background import log_errors, spawn
from tpunb.process.log import logger
from tpunb.transport.identity import Identity
from tpunb.transport.link import CROWDED_HANDSHAKE_SECONDS, tune
from tpunb.transport.messages import HEADER, Call, FrameKind, as_sendable, dispatch, encode, frame

Result = TypeVar("Result")
_CHUNK_BYTES = 256 * 1024
_TLS_RECORD_BYTES = 16 * 1024
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Peer:
    """Gives each message to the method of `handler` that `@handles` it.

    A message that can't be read or handled costs only itself: a call is answered with the error, a one-way message is
    logged, and the connection stays open. Use a peer only on its event loop's thread.
    """

    def __init__(self, sock: socket.socket, handler: object) -> None:
        self.handler = handler
        self.on_close: Callable[[], None] | None = None
        self.closed = False
        self._sock, self._loop = sock, asyncio.get_running_loop()
        self._has_heard = False
        self._received = bytearray()
        # What the socket has not taken yet. These are views, so a message to many peers is in memory only once.
        self._unsent: deque[memoryview] = deque()
        self._is_waiting_to_write = False
        self._tokens = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    async def call(self, call: Call[Result]) -> Result:
        if self.closed:
            raise ConnectionError("the connection was closed")
        token = next(self._tokens)
        self._calls[token] = self._loop.create_future()
        try:
            self.write(FrameKind.CALL, token, encode(call))
            return await self._calls[token]
        finally:
            del self._calls[token]

    def send(self, message: object) -> None:
        self.write(FrameKind.ONE_WAY, 0, encode(message))

    def write(self, kind: FrameKind, token: int, body: bytes) -> None:
        """Sends a message that is already encoded. It never waits, and it does nothing once the peer is closed."""
        if self.closed:
            return
        if len(body) < _TLS_RECORD_BYTES:
            self._unsent.append(memoryview(frame(kind, token, body)))
        else:
            self._unsent += memoryview(HEADER.pack(kind, token, len(body))), memoryview(body)
        if not self._is_waiting_to_write:
            self._flush()

    def _flush(self) -> None:
        try:
            while self._unsent:
                rest = self._unsent[0][self._sock.send(self._unsent[0][:_CHUNK_BYTES]) :]
                if rest:
                    self._unsent[0] = rest
                else:
                    self._unsent.popleft()
        except _NOT_READY:
            pass
        except OSError:  # reading finds the same error, after whatever the other end sent last
            self._unsent.clear()
        if self._unsent and not self._is_waiting_to_write:
            self._loop.add_writer(self._sock.fileno(), self._flush)
        elif self._is_waiting_to_write and not self._unsent:
            self._loop.remove_writer(self._sock.fileno())
        self._is_waiting_to_write = bool(self._unsent)

    def _read(self) -> None:
        # TLS gives one record at a time, and reads no further. So the loop calls again if more has come.
        try:
            data = self._sock.recv(4 * _TLS_RECORD_BYTES)
        except _NOT_READY:
            return
        except OSError as error:
            logger.warning("%s: %s", "Lost a connection" if self._has_heard else "Refused a caller", error)
            data = b""
        if not data:
            return self._lose()
        self._has_heard = True
        received = self._received
        received += data
        while len(received) >= HEADER.size and not self.closed:
            kind, token, size = HEADER.unpack_from(received)
            end = HEADER.size + size
            if len(received) < end:
                return
            body = received[HEADER.size : end]
            del received[:end]
            self._handle(kind, token, body)

    def _handle(self, kind: int, token: int, body: bytearray) -> None:
        if kind == FrameKind.ONE_WAY:
            try:
                dispatch(self.handler, pickle.loads(body))
            except Exception:
                logger.exception("%s could not handle a message.", type(self.handler).__name__)
        elif kind == FrameKind.CALL:
            self._serve(token, body)
        elif token in self._calls and not self._calls[token].done():
            _settle(self._calls[token], kind, body)

    def _serve(self, token: int, body: bytearray) -> None:
        try:
            result = dispatch(self.handler, pickle.loads(body))
            if asyncio.iscoroutine(result):
                spawn(self._answer_later(token, result))
            else:
                self.write(FrameKind.RESULT, token, encode(result))
        except Exception as error:
            self.write(FrameKind.ERROR, token, encode(as_sendable(error)))

    async def _answer_later(self, token: int, result: Awaitable[object]) -> None:
        try:
            self.write(FrameKind.RESULT, token, encode(await result))
        except Exception as error:
            self.write(FrameKind.ERROR, token, encode(as_sendable(error)))

    def close_if_silent(self) -> None:
        if not self._has_heard:
            self.close()

    def _lose(self) -> None:
        self.close()
        if self.on_close:
            self.on_close()

    def close(self) -> None:
        """Closes the socket, and fails the calls that wait on it. `on_close` is only for a close by the other end."""
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self._unsent.clear()
        for future in self._calls.values():
            if not future.done():
                future.set_exception(ConnectionError("the connection was closed"))


def _settle(future: asyncio.Future[Any], kind: int, body: bytearray) -> None:
    try:
        answer = pickle.loads(body)
    except Exception as error:
        return future.set_exception(as_sendable(error))
    if kind == FrameKind.ERROR:
        future.set_exception(answer)
    else:
        future.set_result(answer)


async def accept_peers(listener: socket.socket, identity: Identity, greet: Callable[[Peer], object]) -> None:
    """Makes a peer of each caller, with `greet(peer)` as its handler.

    The TLS handshake happens in the peer's first reads, which give it no bytes until the caller has proved itself.
    """
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        try:
            sock, _ = await loop.sock_accept(listener)
        except OSError:  # such as having too many open files
            logger.exception("Can't accept a caller.")
            await asyncio.sleep(1)
            continue
        with log_errors("accepting a caller"), sock:
            tune(sock)
            peer = Peer(identity.listener.wrap_socket(sock, server_side=True, do_handshake_on_connect=False), None)
            peer.handler = greet(peer)
            loop.call_later(CROWDED_HANDSHAKE_SECONDS, peer.close_if_silent)
