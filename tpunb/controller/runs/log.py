"""The controller's copy of a run's log."""

from __future__ import annotations

import os
import tempfile
from typing import IO, Any

from tpunb.process.log import logger
from tpunb.protocol.runs import RunLogPart
from tpunb.run_log.entries import encode_entry

_READ_BYTES = 4 * 2**20
_MEMORY_BYTES = 256 * 1024  # a log that stays shorter than this never needs a file


class RunLog:
    """All that follows the header, byte for byte as a notebook stores it. So a copy can resume from its own size.

    The older part is in a nameless file, and the newer in memory. While the disk is full, all that is new stays there.
    """

    def __init__(self) -> None:
        self.is_closed = False
        self.is_copied = False  # a notebook has read it to its end
        self.has_news = False  # it has changed since the notebook was last told
        self._unfinished: dict[int, tuple[str, ...]] = {}
        self._file: IO[bytes] | None = None
        self._in_file = 0
        self._in_memory = bytearray()
        self._is_failing = False

    def write(self, entry: dict[str, Any]) -> None:
        self.append(encode_entry(entry))

    def append(self, line: bytes) -> None:
        if self.is_closed:
            return
        self._in_memory += line
        self.has_news = True
        if len(self._in_memory) > _MEMORY_BYTES:
            self._move_to_file()

    def _move_to_file(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            written = self._file.write(self._in_memory)
        except OSError as error:
            if not self._is_failing:
                logger.warning("Keeping a run's log in memory: %s", error)
            self._is_failing = True
        else:
            self._in_file += written
            del self._in_memory[:written]

    def set_unfinished(self, rank: int, lines: tuple[str, ...]) -> None:
        """Keeps a rank's latest output that is not final. It is shown to watchers, and not stored."""
        self._unfinished[rank], self.has_news = lines, True

    def close(self, last_entry: dict[str, Any]) -> None:
        self.write(last_entry)
        self.is_closed, self._unfinished = True, {}

    def discard(self) -> None:
        if self._file:
            self._file.close()

    def read(self, offset: int) -> RunLogPart:
        if self._file and offset < self._in_file:
            data = os.pread(self._file.fileno(), _READ_BYTES, offset)
        else:
            start = offset - self._in_file
            data = bytes(self._in_memory[start : start + _READ_BYTES])
        has_more = offset + len(data) < self._in_file + len(self._in_memory)
        is_last = self.is_closed and not has_more
        self.is_copied |= is_last
        return RunLogPart(data, has_more, is_last, self._unfinished)
