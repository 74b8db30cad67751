"""Writing and deleting synced files on a disk that several workers may share. Only writers need the lock."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(root: Path) -> Iterator[None]:
    """Waits until no other worker is changing the files below `root`, and keeps them all out meanwhile."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write(root: Path, name: str, data: bytes) -> None:
    """A reader sees the old file or the new one, and never a part."""
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{os.getpid()}.tmp")
    try:
        staged.write_bytes(data)
        forget_bytecode(path)
        staged.rename(path)
    finally:
        staged.unlink(missing_ok=True)


def make_way(root: Path, name: str) -> None:
    """Deletes a directory that has this file's name, or a file that has the name of one of its directories."""
    if (root / name).is_dir():
        shutil.rmtree(root / name)
    for directory in Path(name).parents[:-1]:
        if (root / directory).is_file():
            (root / directory).unlink()


def delete(root: Path, name: str) -> None:
    """Also deletes the directories that this leaves empty. They could be imported, or be in a new file's way."""
    path = root / name
    if path.is_file():  # or another worker has deleted it, and may have put a directory there
        forget_bytecode(path)
        path.unlink()
    with contextlib.suppress(OSError):  # there is none, or it has other files
        (path.parent / "__pycache__").rmdir()
    with contextlib.suppress(OSError):  # from here up they have other files
        for directory in Path(name).parents[:-1]:
            (root / directory).rmdir()


def forget_bytecode(path: Path) -> None:
    """Python matches bytecode to its source only by size and second."""
    if path.suffix == ".py":
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
