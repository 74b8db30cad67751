"""Copies of synced files in a host's working directory, so that relative paths mean what they mean in the notebook.

The directory belongs to the user. So a manifest lists the copies, and no other file is ever replaced or deleted.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import xxhash

from tpunb.files import disk

MANIFEST = ".tpunb-synced.json"


class WorkingCopy:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def update(self, changes: Mapping[str, bytes | None]) -> list[str]:
        """Writes these files, and deletes those that are None. Returns those where the host has something else."""
        blocked = []
        with self._manifest() as digests:
            # Deletions come first, as a file may take the name of a directory.
            for name, data in sorted(changes.items(), key=lambda change: change[1] is not None):
                try:
                    if not self._change(name, data, digests):
                        blocked.append(name)
                except (IsADirectoryError, NotADirectoryError, FileExistsError):
                    digests.pop(name, None)
                    blocked += [] if data is None else [name]
        return blocked

    def clear(self) -> None:
        """Deletes the copies that nobody has changed."""
        if (self.directory / MANIFEST).exists():
            with self._manifest() as digests:
                names = list(digests)
            self.update(dict.fromkeys(names))

    def _change(self, name: str, data: bytes | None, digests: dict[str, str]) -> bool:
        """Returns False if another file is in the way."""
        present = _digest_of_file(self.directory / name)
        is_ours = present is not None and present == digests.get(name)
        if data is None:
            digests.pop(name, None)
            if is_ours:
                disk.delete(self.directory, name)
        elif present != (wanted := xxhash.xxh3_128_hexdigest(data)):
            if present is not None and not is_ours:
                return False
            disk.write(self.directory, name, data)
            digests[name] = wanted
        return True

    @contextlib.contextmanager
    def _manifest(self) -> Iterator[dict[str, str]]:
        """The digest of each copy. Several workers may share the directory, so it is locked meanwhile."""
        path = self.directory / MANIFEST
        with disk.locked(self.directory):
            before = json.loads(path.read_text()) if path.exists() else {}
            digests = dict(before)
            try:
                yield digests
            finally:
                if before and not digests:
                    path.unlink()
                elif digests != before:
                    disk.write(self.directory, MANIFEST, json.dumps(digests).encode())


def _digest_of_file(path: Path) -> str | None:
    try:
        return xxhash.xxh3_128_hexdigest(path.read_bytes())
    except FileNotFoundError:
        return None
