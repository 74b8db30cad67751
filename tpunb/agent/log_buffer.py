"""Everything that a rank's workers have printed, for `%tpu_logs`."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO

from tpunb.process.log import logger
from tpunb.protocol.hosts import LogPart

KEPT_BYTES = 128 * 2**20
TAIL_LINE_BYTES = 10_000  # a tail cuts each line to this length
_CHUNK_BYTES = 2**20
_CUT = b" ... (line cut; %tpu_logs --save DIR, without --tail, has it all)"


class LogBuffer:
    """Keeps at least the last `kept` bytes, in two nameless files that vanish with the agent. Any thread may read."""

    def __init__(self, kept: int = KEPT_BYTES) -> None:
        self.end = 0  # how many bytes it has taken so far
        self._kept = kept
        self._files: list[tuple[int, IO[bytes]]] = []  # each with the offset of its first byte
        self._lock = threading.Lock()
        self._is_failing = False

    def write(self, data: bytes | bytearray) -> None:
        try:
            with self._lock:
                self._append(data)
            self._is_failing = False
        except OSError as error:  # a full disk costs the log, and not the cell
            if not self._is_failing:
                logger.warning("Can't keep a worker's output for %%tpu_logs: %s", error)
            self._is_failing = True

    def _append(self, data: bytes | bytearray) -> None:
        if not self._files or self.end - self._files[-1][0] >= self._kept:
            if len(self._files) == 2:
                _, oldest = self._files.pop(0)
                oldest.close()
            self._files.append((self.end, tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
        _, newest = self._files[-1]
        self.end += newest.write(data)

    @property
    def _oldest(self) -> int:
        return self._files[0][0] if self._files else 0

    def read(self, start: int, size: int) -> LogPart:
        """Up to `size` bytes from offset `start`, or else from the oldest byte that is kept."""
        with self._lock:
            start, data = max(start, self._oldest), b""
            for offset, file in self._files:
                if len(data) < size and start + len(data) >= offset:
                    data += os.pread(file.fileno(), size - len(data), start + len(data) - offset)
        return LogPart(data, start + len(data))

    def tail(self, count: int, text: bytes = b"") -> bytes:
        """The last `count` lines that contain `text`. Long lines are cut, so its memory doesn't depend on theirs."""
        end = self.end
        start = 0 if text else self._start_of_last(count + 1, end)
        return b"".join(deque(self._matching_lines(start, end, text), maxlen=count))

    def _start_of_last(self, newlines: int, end: int) -> int:
        """An offset that is followed by at least so many newlines, if the log has them, and by little else."""
        while newlines > 0 and end > self._oldest:
            start = max(self._oldest, end - _CHUNK_BYTES)
            newlines -= self.read(start, end - start).data.count(b"\n")
            end = start
        return end

    def _matching_lines(self, start: int, end: int, text: bytes) -> Iterator[bytes]:
        head, overlap, matches = b"", b"", False  # what is known of the line that the last chunk left unfinished
        while start < end:
            part = self.read(start, min(_CHUNK_BYTES, end - start))
            start = part.end
            *finished, rest = part.data.split(b"\n")
            for line in finished:
                if matches or text in overlap + line:
                    yield _cut(head + line[: TAIL_LINE_BYTES + 1])
                head, overlap, matches = b"", b"", False
            head = (head + rest[: TAIL_LINE_BYTES + 1])[: TAIL_LINE_BYTES + 1]
            matches = matches or text in overlap + rest
            overlap = (overlap + rest)[-len(text) :] if text else b""
        if head and matches:
            yield _cut(head)


def _cut(line: bytes) -> bytes:
    return (line if len(line) <= TAIL_LINE_BYTES else line[:TAIL_LINE_BYTES] + _CUT) + b"\n"
