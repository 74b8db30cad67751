"""Keeps a run's file equal to the log that the controller has, whatever happens to the file or to its disk."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from tpunb.client.runs import store
from tpunb.model.errors import TpunbError
from tpunb.process.log import logger
from tpunb.protocol.runs import RunLogPart
from tpunb.run_log.entries import Header, encode_entry
from tpunb.run_log.history import entries

_COMPARED_BYTES = 1024


class LogCopy:
    """A run's file. Offsets count from the end of its header, as the controller's do. Use it under a lock."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header = path, header
        self.disk_error: str | None = None  # why the end of the log is only in memory
        self._saved: int | None = None  # how much of the log the file is known to have
        self._unsaved = bytearray()
        self._discarded: bytes | None = None  # what the file had

    def catch_up(self, read: Callable[[int], RunLogPart], lock: AbstractContextManager[object]) -> RunLogPart:
        """Copies what is new, and returns the last part that it read. It takes `lock` itself, and never to `read`.

        A file that was removed or changed is made anew.
        """
        saved = self._verified_size(read) if self._saved is None else self._saved
        with lock:
            self._saved = saved
            if not self.is_as_copied():
                logger.info("Writing %s anew, as it is not what was copied.", self.path)
                self._start_again()
        while True:
            part = read(self._saved + len(self._unsaved))
            with lock:
                self.append(part.data)
            if not part.has_more:
                return part

    def is_as_copied(self) -> bool:
        return self._saved is not None and self._saved >= 0 and self._size_on_disk() == self._saved

    def forget_progress(self) -> None:
        """Has the next `catch_up` compare the file with the log, as others may have written to it."""
        self._saved, self.disk_error = None, None
        self._unsaved.clear()

    def append(self, data: bytes) -> None:
        self._unsaved += data
        if not self._unsaved or self._saved is None:
            return
        try:
            with self.path.open("r+b", buffering=0) as file:
                if file.seek(0, os.SEEK_END) != len(encode_entry(self.header)) + self._saved:
                    raise OSError(0, "it was changed meanwhile")
                while self._unsaved:
                    written = file.write(self._unsaved)
                    self._saved += written
                    del self._unsaved[:written]
            self.disk_error = None
        except OSError as error:
            self.disk_error = error.strerror

    def discard(self) -> None:
        """Removes the file of a run that has ended. Its lines can still be read from here."""
        with contextlib.suppress(OSError):  # then it is gone, or stays
            data = self.path.read_bytes()
            self.path.unlink()
            self._discarded, self._saved = data, None

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """The whole lines from `offset` on, with those that could not be saved."""
        try:
            file = self.path.open("rb") if self._discarded is None else io.BytesIO(self._discarded)
        except OSError as error:
            raise TpunbError(
                f"Can't read the run's file {self.path}: {error.strerror}. %tpu_runs lists the runs."
            ) from None
        with file:
            file.seek(len(file.readline()) + offset)
            rest = b""
            for line in file:
                if line.endswith(b"\n"):
                    yield line
                else:
                    rest = line
        unsaved = rest + self._unsaved[max(0, offset - (self._saved or 0)) :]
        for line in io.BytesIO(unsaved):
            # An editor may have dropped the last newline. Any other line without one is still being written.
            if line.endswith(b"\n") or next(entries([line]), {}).get("type") == "end":
                yield line

    def _size_on_disk(self) -> int | None:
        try:
            return self.path.stat().st_size - len(encode_entry(self.header))
        except OSError:
            return None

    def _verified_size(self, read: Callable[[int], RunLogPart]) -> int:
        """How much of the log the file has, judged by its last bytes. It is -1 if those are not the log's."""
        size = self._size_on_disk()
        if size is None or size < 0:
            return -1
        count = min(size, _COMPARED_BYTES)
        with self.path.open("rb") as file:
            file.seek(-count, os.SEEK_END)
            ours = file.read()
        return size if not count or read(size - count).data[:count] == ours else -1

    def _start_again(self) -> None:
        self._saved = 0
        self._unsaved.clear()
        if store.holds(self.path, self.header["id"]):
            self.path.unlink()
        self.path, self.header = store.create(self.header, self.path.parent)
