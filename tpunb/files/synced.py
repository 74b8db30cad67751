"""What the notebook syncs, and where each file belongs on a host.

A synced file's name is the number of its `SyncedPath`, and then its path from that one's parent: `0/project/model.py`.
"""

from __future__ import annotations

import io
import os
import socket
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DirectoryId:
    """Is equal in two processes if they see one and the same directory."""

    machine: str
    device: int
    inode: int

    @classmethod
    def of(cls, directory: Path | str) -> DirectoryId:
        status = os.stat(directory)
        return cls(socket.gethostname(), status.st_dev, status.st_ino)


@dataclass(frozen=True)
class SyncedPath:
    """A file or a directory of the notebook's machine that is kept current on the hosts."""

    number: int
    path: str
    import_roots: tuple[str, ...]  # the directories to import from, relative to the parent of `path`
    notebook_directory: DirectoryId  # the notebook's working directory, when the path was added
    bases: tuple[str, ...]  # what lies below these directories is also copied to the hosts' working directories

    def name_of(self, path: Path) -> str:
        return f"{self.number}/{path.relative_to(Path(self.path).parent)}"

    def original(self, name: str) -> str:
        """Where the notebook's machine has the file of this name."""
        return os.path.join(os.path.dirname(self.path), name.partition("/")[2])

    def place(self, name: str) -> str | None:
        """The file's path from a host's working directory, if it has a copy there."""
        original = os.path.join(self.original(name), "")
        prefixes = (os.path.join(base, "") for base in self.bases)
        return next((original[len(prefix) : -1] for prefix in prefixes if original.startswith(prefix)), None)


def number_in(name: str) -> int:
    """The number of the `SyncedPath` that a file belongs to."""
    return int(name.partition("/")[0])


def import_roots(paths: Iterable[SyncedPath]) -> list[str]:
    """The directories to import from, named as synced files are."""
    return [f"{path.number}/{root}" for path in paths for root in path.import_roots]


@dataclass(frozen=True)
class SyncedCode:
    """The synced files as they are at one moment, for processes that are no workers of the connection."""

    archive: bytes
    roots: tuple[str, ...]
    top_names: frozenset[str]  # those that can be imported from the roots

    @classmethod
    def of(cls, files: Mapping[str, bytes], paths: Iterable[SyncedPath]) -> SyncedCode:
        roots, buffer = tuple(root.rstrip("/") + "/" for root in import_roots(paths)), io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in sorted(files.items()):
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
        modules = [name.removeprefix(root) for root in roots for name in files if name.startswith(root)]
        tops = frozenset(name.partition("/")[0].removesuffix(".py") for name in modules if name.endswith(".py"))
        return cls(buffer.getvalue(), roots, tops)
