"""Reads files for `%tpu_fetch`, each in one version, while a run may be replacing, extending or rewriting them."""

from __future__ import annotations

import enum
import glob
import os
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import xxhash

PART_BYTES = 16 * 2**20  # the most that is read at once
_ATTEMPTS = 3
# A file's time may miss a change for this long: one long write sets it only once, and a memory map does so rarely.
_SETTLED_SECONDS = 60.0
_CLOCK_TICK_SECONDS = 0.02
_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
NEWLINE_DIGEST = xxhash.xxh3_128_intdigest(b"\n")


@dataclass(frozen=True)
class Span:
    """Some bytes of a file."""

    path: str
    start: int
    size: int


def spans_of(path: str, size: int) -> list[Span]:
    return [Span(path, start, min(PART_BYTES, size - start)) for start in range(0, size, PART_BYTES)]


def digest(span: Span) -> int | None:
    """Gives None if the file is gone."""
    try:
        with open(span.path, "rb") as file:
            file.seek(span.start)
            return xxhash.xxh3_128_intdigest(file.read(span.size))
    except _GONE:
        return None


class Outcome(enum.Enum):
    WHOLE = enum.auto()
    UNFINISHED = enum.auto()  # the pieces are what the file held at one moment, but it was still being written
    UNSTEADY = enum.auto()  # it was rewritten during every attempt, so the pieces are of no use
    GONE = enum.auto()


class Piece(NamedTuple):
    path: str
    start: int  # 0 drops the file's earlier pieces
    data: bytes


class End(NamedTuple):
    path: str
    outcome: Outcome


Part = tuple[list[Piece | End], bool]  # and whether more parts follow


def read_in_parts(paths: Sequence[str]) -> Generator[Part, None, None]:
    """Between two parts a file stays open, so that it doesn't matter if another takes its name."""
    items: list[Piece | End] = []
    writers, work = _Writers(), 0
    for path in paths:
        for item in _read(path, writers):
            if isinstance(item, int):
                work += item
            else:
                items.append(item)
                work += len(item.data) if isinstance(item, Piece) else 0
            if work >= PART_BYTES:
                yield items, True
                items, work = [], 0
    yield items, False


def _read(path: str, writers: _Writers) -> Iterator[Piece | End | int]:
    """A number counts bytes that were read only as a check, so that no call takes long."""
    for _ in range(_ATTEMPTS):
        try:
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except _GONE:
            yield End(path, Outcome.GONE)
            return
        with file:
            before, sent, checked = os.fstat(file.fileno()), xxhash.xxh3_128(), xxhash.xxh3_128()
            size = 0
            for data in _chunks(file, before.st_size):
                yield Piece(path, size, data)
                sent.update(data)
                size += len(data)
            # A writer that has closed the file by now has also changed its size or its time by the next line.
            is_open = writers.have_open(path, before)
            after = os.fstat(file.fileno())
            has_changed = (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns)
            if has_changed or is_open or time.time() - after.st_mtime < _SETTLED_SECONDS:
                for data in _chunks(file, size):
                    checked.update(data)
                    yield len(data)
                if size < before.st_size or checked.digest() != sent.digest():
                    continue
            yield End(path, Outcome.UNFINISHED if has_changed or is_open else Outcome.WHOLE)
            return
    yield End(path, Outcome.UNSTEADY)


def _chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The first `size` bytes, or as many as there are. There is always a first chunk."""
    file.seek(0)
    yield (data := file.read(min(PART_BYTES, size)))
    while data and (size := size - len(data)) and (data := file.read(min(PART_BYTES, size))):
        yield data


class _Writers:
    """Knows which files this machine's processes have open for writing. Such a file may be half written."""

    def __init__(self) -> None:
        self._links: dict[str, list[str]] = {}  # the entries of /proc that lead to each path
        self._looked_at = 0.0

    def have_open(self, path: str, status: os.stat_result) -> bool:
        if not self._looked_at or self._looked_at - _CLOCK_TICK_SECONDS < status.st_ctime < time.time():
            self._look()
        return any(_is_for_writing(link) for link in self._links.get(os.path.realpath(path), ()))

    def _look(self) -> None:
        self._links, self._looked_at = {}, time.time()
        for link in glob.iglob("/proc/[0-9]*/fd/*"):
            try:
                self._links.setdefault(os.readlink(link), []).append(link)
            except OSError:  # it has been closed, or is another user's
                continue


def _is_for_writing(link: str) -> bool:
    try:
        with open(link.replace("/fd/", "/fdinfo/")) as info:
            return any(line.startswith("flags:") and int(line.split()[1], 8) & os.O_ACCMODE for line in info)
    except OSError:
        return False
