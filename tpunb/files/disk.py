"""Writing and deleting a synced file, while other workers on the same disk may be reading or writing it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from pathlib import Path


def write(root: Path, name: str, data: bytes) -> None:
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    _forget_bytecode(path)
    staged = path.with_name(f".{os.getpid()}.tmp")
    staged.write_bytes(data)
    try:
        staged.rename(path)
    finally:
        staged.unlink(missing_ok=True)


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
