"""Writing and deleting a synced file, while other workers on the same disk may be reading or writing it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from pathlib import Path

_ATTEMPTS = 100


def write(root: Path, name: str, data: bytes) -> None:
    path = root / name
    staged = path.with_name(f".{os.getpid()}.tmp")
    _create(staged, data)
    try:
        _forget_bytecode(path)
        staged.rename(path)
    finally:
        staged.unlink(missing_ok=True)


def _create(path: Path, data: bytes) -> None:
    """Until the file is there, another worker's `delete` may remove its directories, as they are empty."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            return
        except (FileNotFoundError, FileExistsError):  # mkdir raises the second if a directory has just gone
            if not attempts_left:
                raise


def delete(root: Path, name: str) -> None:
    """Also deletes the directories that this leaves empty. They could be imported, or be in a new file's way."""
    path = root / name
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # it is gone already
        _forget_bytecode(path)
        path.unlink()
    with contextlib.suppress(OSError):  # there is none, or it has other files
        (path.parent / "__pycache__").rmdir()
    with contextlib.suppress(OSError):  # from here up they have other files
        for directory in Path(name).parents[:-1]:
            (root / directory).rmdir()


def _forget_bytecode(path: Path) -> None:
    """Python matches bytecode to its source only by size and second."""
    if path.suffix == ".py":
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
