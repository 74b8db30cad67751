"""Everything that a host's workers have printed."""

from __future__ import annotations

import contextlib
import os
import tempfile
from typing import IO

KEPT_BYTES = 128 * 2**20


class LogBuffer:
    """Keeps at least the last `kept` bytes, in two nameless files that vanish with the agent."""

    def __init__(self, kept: int = KEPT_BYTES) -> None:
        self._kept = kept
        self._files: list[tuple[int, IO[bytes]]] = []
        self.end = 0

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the log, not the cell
            self._append(data)

    def _append(self, data: bytes) -> None:
        if not self._files or self.end - self._files[-1][0] >= self._kept:
            if len(self._files) == 2:
                self._files.pop(0)[1].close()
            self._files.append((self.end, tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
        self.end += self._files[-1][1].write(data)

    def read(self, start: int, size: int) -> tuple[int, bytes]:
        """Up to `size` bytes from offset `start`, or from the oldest kept, and where they begin."""
        start = max(start, self._files[0][0]) if self._files else 0
        data = b""
        for offset, file in self._files:
            if len(data) < size and start + len(data) >= offset:
                data += os.pread(file.fileno(), size - len(data), start + len(data) - offset)
        return start, data
