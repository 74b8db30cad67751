"""The record of which files in a local folder have come from the hosts. Every other file is the user's own."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

OWN_PREFIX = ".tpunb-fetch"
# Marks a folder that a fetch has made. To send back only its small files would give hosts checkpoints without weights.
FOLDER_MARK = f"{OWN_PREFIX}ed"
RECORD = f"{OWN_PREFIX}ed.json"
STAGING_PREFIX = f"{OWN_PREFIX}-"


class Fetched(NamedTuple):
    source: str  # the path or the pattern that the user gave
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, path: Path, source: str) -> Fetched:
        status = path.lstat()
        return cls(source, status.st_size, status.st_mtime_ns)

    def describes(self, path: Path) -> bool:
        """Whether the file is still as it was fetched. Once the user has changed it, it is theirs."""
        try:
            return self == Fetched.of(path, self.source)
        except OSError:
            return False


def read_record(folder: Path) -> dict[Path, Fetched]:
    """A record that can't be read counts as empty, which is safe: all files are then the user's."""
    try:
        return {folder / name: Fetched(*entry) for name, entry in json.loads((folder / RECORD).read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def format_record(folder: Path, record: dict[Path, Fetched]) -> bytes:
    start = len(os.path.join(folder, ""))
    return json.dumps({str(path)[start:]: entry for path, entry in record.items()}).encode()
