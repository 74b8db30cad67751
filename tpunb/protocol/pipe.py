"""A worker's standard output, which carries its text and its messages to the agent in one order.

Native code and subprocesses write plain bytes to it. Python writes frames, each small enough for
the kernel to write whole. So a request's reply can't overtake its output, and what a worker wrote
before it crashed or took the GIL still arrives.
"""

from __future__ import annotations

import contextlib
import io
import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tpunb.protocol.requests import Reply
from tpunb.transport.messages import HEADER, FrameKind, encode, frame

MARK_BYTES = 8
_ROOM = select.PIPE_BUF - MARK_BYTES - 3
# FORKED is a copy of a forked child's lines. It is only echoed, as the child's listener is of no use to the run.
NATIVE, STDOUT, STDERR, STDOUT_BLOCK, STDERR_BLOCK, FORKED, _FIRST, _NEXT, MESSAGE = range(9)
NATIVE_STDERR = -1  # descriptor 2 is a pipe of its own
GAP = b"\0"  # stands for bytes that were left out of an echo
_PYTHONS = {STDOUT: STDOUT, STDOUT_BLOCK: STDOUT, STDERR: STDERR, STDERR_BLOCK: STDERR}
_ECHO_SECONDS = 2.0
_LONGEST_FORKED_LINE = 16_000


# The messages. A worker also sends records of output, and publications. `agent/capture.py` handles them all.


@dataclass(frozen=True)
class Ready:
    """The worker has started. What it has printed so far belongs to no cell."""


@dataclass(frozen=True)
class Began:
    request_id: str
    shows_earlier_output: bool


@dataclass(frozen=True)
class Ended:
    """The request that began last has ended."""

    reply: Reply


@dataclass(frozen=True)
class Logged:
    """A record of tpunb's own log."""

    record: str


@dataclass(frozen=True)
class WantEcho:
    """From now on, or no longer, the worker wants the plain bytes of the running request back. It can't see them."""

    is_wanted: bool


@dataclass(frozen=True)
class Echo:
    """The agent's answer. The last one has no data."""

    kind: int = NATIVE
    data: bytes = b""


def new_mark() -> bytes:
    """The random bytes with which each of a worker's frames begins."""
    return b"\xfe" + os.urandom(MARK_BYTES - 1).replace(b"\xfe", b"\xfd")  # 0xfe is never in UTF-8


class PipeWriter:
    def __init__(self, mark: bytes) -> None:
        self._mark = mark
        self._fd = os.dup(1)  # user code may redirect descriptor 1
        self._lock = threading.RLock()
        self._listener: Callable[[int, bytes], None] | None = None
        self._echo_ended = threading.Event()
        self._pid = os.getpid()
        self._begun: dict[int, bytes] = {}  # in a forked child, the start of each stream's line

    def write(self, kind: int, data: bytes) -> None:
        if len(data) > _ROOM:
            for start in range(0, len(data), _ROOM):
                self.write(kind, data[start : start + _ROOM])
        else:
            os.write(self._fd, self._mark + (kind << 16 | len(data)).to_bytes(3) + data)
            if (listener := self._listener) and kind in _PYTHONS:
                (listener if os.getpid() == self._pid else self._pass_to_parent)(_PYTHONS[kind], data)

    def _pass_to_parent(self, stream: int, data: bytes) -> None:
        """It sends whole lines, so that those of several children don't mix."""
        lines, _, rest = (self._begun.get(stream, b"") + data.replace(b"\r", b"\n")).rpartition(b"\n")
        self._begun[stream] = rest if len(rest) <= _LONGEST_FORKED_LINE else GAP
        if lines:
            self.write(FORKED, lines + b"\n")

    @contextlib.contextmanager
    def overheard(self, listener: Callable[[int, bytes], None]) -> Iterator[None]:
        """Gives `listener` all output with its stream: Python's as it is written, and the rest a moment later."""
        self._listener = listener
        self.send(WantEcho(True))
        try:
            yield
        finally:
            try:
                self._echo_ended.clear()
                self.send(WantEcho(False))
                self._echo_ended.wait(_ECHO_SECONDS)
            finally:
                self._listener = None

    def hear(self, echo: Echo) -> None:
        if not echo.data:
            self._echo_ended.set()
        elif listener := self._listener:
            listener(echo.kind, echo.data)

    def send(self, message: object) -> None:
        data = frame(FrameKind.ONE_WAY, 0, encode(message))
        with self._lock:
            self.write(_FIRST, data[:_ROOM])
            if len(data) > _ROOM:
                self.write(_NEXT, data[_ROOM:])

    def capture_streams(self) -> None:
        sys.stdout = _Stream(self, sys.stdout, STDOUT, STDOUT_BLOCK)
        sys.stderr = _Stream(self, sys.stderr, STDERR, STDERR_BLOCK)


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, pipe: PipeWriter, original: Any, kind: int, block_kind: int) -> None:
        self._write, self._original, self._kind, self._block_kind = pipe.write, original, kind, block_kind
        self._descriptor = original.fileno()
        self._pipe_stat = os.fstat(self._descriptor)

    def write(self, text: str) -> int:
        data = str.encode(text, "utf-8", "backslashreplace")
        if not os.path.samestat(os.fstat(self._descriptor), self._pipe_stat):  # the user's code has redirected it
            with open(self._descriptor, "wb", closefd=False) as file:
                file.write(data)
            return len(text)
        block = 1 < len(data) <= _ROOM and b"\n" in data[:-1] and b"\r" not in data
        self._write(self._block_kind if block else self._kind, data)
        return len(text)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stays open: later cells need it."""

    def __getattr__(self, name: str) -> Any:
        if self._original.closed:  # with a wrapper that the user's code had put around its buffer
            raw = io.FileIO(self._descriptor, "w", closefd=False)
            self._original = io.TextIOWrapper(raw, self.encoding, write_through=True)
        return getattr(self._original, name)

    def detach(self) -> Any:
        return self.buffer

    def fileno(self) -> int:
        return self._descriptor


class PipeReader:
    def __init__(self, mark: bytes) -> None:
        self._mark = mark
        self._rest = b""
        self._message = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, bytearray]]:
        """Gives each piece of text with its kind, and each message's pickle with MESSAGE. Plain writes are joined."""
        run_kind, run = NATIVE, bytearray()
        for kind, payload in self._split(self._rest + data):
            if run and (kind != run_kind or kind > STDERR):
                yield run_kind, run
                run = bytearray()
            if kind < _FIRST:
                run_kind = kind
                run += payload
                continue
            if kind == _FIRST:
                self._message.clear()
            message = self._message
            message += payload
            _, _, size = HEADER.unpack_from(message)
            if len(message) == HEADER.size + size:
                yield MESSAGE, message[HEADER.size :]
        if run:
            yield run_kind, run

    def _split(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        mark, position = self._mark, 0
        while (start := data.find(mark, position)) >= 0:
            if start > position:
                yield NATIVE, data[position:start]
            body = start + MARK_BYTES + 3
            if body > len(data) or (end := body + (data[body - 2] << 8 | data[body - 1])) > len(data):
                self._rest = data[start:]
                return
            yield data[body - 3], data[body:end]
            position = end
        cut = data.rfind(mark[:1], max(position, len(data) - MARK_BYTES))
        if cut < 0 or not mark.startswith(data[cut:]):
            cut = len(data)
        self._rest = data[cut:]
        if cut > position:
            yield NATIVE, data[position:cut]
