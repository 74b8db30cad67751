"""The asyncio end of a link: calls, results and notifications in both directions.

A message is `(token, method, args)`. A notification has no token. A result repeats its call's token,
with "return" or "raise" for the method.
"""

from __future__ import annotations

import asyncio
import hmac
import itertools
import os
import pickle
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from tpunb.model.errors import TpunbError
from tpunb.transport.link import HANDSHAKE_SECONDS, HEADER, NONCE_BYTES, PROOF_BYTES, encode, prove, tune

_tasks: set[asyncio.Task[Any]] = set()


def spawn(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Starts a task and holds on to it, since the event loop doesn't."""
    task = asyncio.get_running_loop().create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def portable(error: Exception) -> TpunbError:
    """An error that the other end can unpickle and show."""
    if isinstance(error, TpunbError):
        return error
    return TpunbError("tpunb failed unexpectedly:\n" + "".join(traceback.format_exception(error)))


class Peer(asyncio.BufferedProtocol):
    """Hands each message to `handler.on_<method>(peer, *args)`.

    With a `secret` it listens, and unpickles nothing until the caller has proved it.
    """

    def __init__(self, handler: Any, secret: bytes | None = None) -> None:
        self.handler = handler
        self.on_close: Callable[[], None] | None = None
        self.closed = False
        self._secret = secret
        self._nonce = os.urandom(NONCE_BYTES)
        self._scratch = memoryview(bytearray(65536))
        self._received = bytearray()
        self._tokens = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        tune(transport.get_extra_info("socket"))
        if self._secret is not None:
            transport.write(self._nonce)
            asyncio.get_running_loop().call_later(HANDSHAKE_SECONDS, self._drop_stranger)

    def _drop_stranger(self) -> None:
        if self._secret is not None:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        for future in self._calls.values():
            if not future.done():
                future.set_exception(ConnectionError("the connection was closed"))
        if self.on_close:
            self.on_close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        received = self._received
        received += self._scratch[:nbytes]
        if self._secret is not None and not self._admit(self._secret):
            return
        while len(received) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(received)[0]
            if len(received) < end:
                return
            message = pickle.loads(received[HEADER.size : end])
            del received[:end]
            self._dispatch(*message)

    def _admit(self, secret: bytes) -> bool:
        size = PROOF_BYTES + NONCE_BYTES
        if len(self._received) < size:
            return False
        if not hmac.compare_digest(self._received[:PROOF_BYTES], prove(secret, b"caller", self._nonce)):
            self._transport.abort()
            return False
        self._transport.write(prove(secret, b"listener", bytes(self._received[PROOF_BYTES:size])))
        del self._received[:size]
        self._secret = None
        return True

    def _dispatch(self, token: int | None, method: str, args: Any) -> None:
        if token is None:
            getattr(self.handler, "on_" + method)(self, *args)
        elif method in ("return", "raise"):
            future = self._calls.get(token)
            if future and not future.done():
                (future.set_result if method == "return" else future.set_exception)(args)
        else:
            spawn(self._serve(token, method, args))

    async def _serve(self, token: int, method: str, args: Any) -> None:
        try:
            result = getattr(self.handler, "on_" + method)(self, *args)
            self.write(encode((token, "return", await result if asyncio.iscoroutine(result) else result)))
        except Exception as error:
            self.write(encode((token, "raise", portable(error))))

    def write(self, encoded: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(encoded)

    def notify(self, method: str, *args: Any) -> None:
        self.write(encode((None, method, args)))

    async def call(self, method: str, *args: Any) -> Any:
        if self.closed:
            raise ConnectionError("the connection was closed")
        token = next(self._tokens)
        self._calls[token] = asyncio.get_running_loop().create_future()
        self.write(encode((token, method, args)))
        try:
            return await self._calls[token]
        finally:
            del self._calls[token]

    def close(self) -> None:
        self.on_close = None
        self._transport.close()
