"""Lists and reads files for `%tpu_fetch`."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass, field

import xxhash

from tpunb.model.errors import TpunbError

MAX_FILES = 100_000


@dataclass(frozen=True)
class Listing:
    """What one host has under a path."""

    path: str  # absolute
    is_folder: bool
    sizes: dict[str, int] = field(default_factory=dict)  # by each file's path inside the folder; a lone file's is ""
    skipped: list[str] = field(default_factory=list)  # links to folders, broken links, pipes and the like

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name) if name else self.path


@dataclass(frozen=True)
class Span:
    """Some bytes of a file."""

    path: str
    start: int
    size: int


def list_files(path: str) -> Listing | None:
    """Gives None if there is nothing at `path`."""
    if not os.path.exists(path):
        return None
    listing = Listing(path, os.path.isdir(path))
    pending = [""]
    while pending:
        name = pending.pop()
        inner = listing.path_of(name)
        if os.path.isdir(inner) and not (name and os.path.islink(inner)):
            pending += (os.path.join(name, entry) for entry in os.listdir(inner))
        elif (size := _size_of_plain_file(inner)) is not None:
            listing.sizes[name] = size
        else:
            listing.skipped.append(name)
        if len(listing.sizes) + len(pending) > MAX_FILES:
            raise TpunbError(
                f"{path} has over {MAX_FILES:,} files. Fetch a part of it, or make an archive there first."
            )
    return listing


def _size_of_plain_file(path: str) -> int | None:
    try:
        status = os.stat(path)
    except OSError:  # a broken link, or a temporary file that is gone
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def read(span: Span) -> bytes:
    with open(span.path, "rb") as file:
        file.seek(span.start)
        data = file.read(span.size)
    if len(data) < span.size:
        raise TpunbError(f"{span.path} has become shorter while it was read. Fetch it again once it is complete.")
    return data


def digest(span: Span) -> int:
    return xxhash.xxh3_128_intdigest(read(span))
