"""Lists what a host has under a path or a pattern, for `%tpu_fetch`."""

from __future__ import annotations

import enum
import glob
import itertools
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from tpunb.files.fetched import OWN_PREFIX
from tpunb.files.synced import DirectoryId
from tpunb.model.errors import TpunbError

MAX_FILES = 100_000
_UNFINISHED_CHECKPOINT = re.compile(r"\.orbax-checkpoint-tmp(-\d+)?$")


class Named(enum.Enum):
    """What the user's path names."""

    FILE = "a file"
    FOLDER = "a folder"
    PATTERN = "a pattern"


@dataclass(frozen=True)
class Listing:
    named: Named
    root: str  # the folder itself, the one that holds the file, or the one before the pattern's first wildcard
    root_id: DirectoryId
    sizes: dict[str, int] = field(default_factory=dict)  # by each file's path from the root
    skipped: list[str] = field(default_factory=list)  # links to folders, broken links, pipes and the like
    unfinished: list[str] = field(default_factory=list)  # checkpoints that will get another name once they are whole


def list_files(directory: str, path: str) -> Listing | None:
    """Gives None if there is nothing at `path`. It is a pattern only if nothing has that very name."""
    path = os.path.expanduser(path)
    whole = os.path.join(directory, path)
    if os.path.isdir(whole):
        return _walk(Named.FOLDER, whole, [""], path)
    if os.path.exists(whole):
        return _walk(Named.FILE, os.path.dirname(whole), [os.path.basename(whole)], path)
    parts = PurePosixPath(path).parts
    fixed = list(itertools.takewhile(lambda part: glob.escape(part) == part, parts))
    if len(fixed) == len(parts):
        return None
    root = os.path.join(directory, *fixed)
    found = glob.iglob(os.path.join(*parts[len(fixed) :]), root_dir=root, recursive=True)
    matches = [os.path.normpath(name) for name in itertools.islice(found, MAX_FILES + 1)]
    return _walk(Named.PATTERN, root, matches, path) if matches else None


def _walk(named: Named, root: str, names: Iterable[str], path: str) -> Listing | None:
    try:
        listing = Listing(named, root, DirectoryId.of(root))
    except FileNotFoundError:
        return None
    pending, seen = list(names), set()
    while pending:
        if len(listing.sizes) + len(pending) > MAX_FILES:
            raise TpunbError(
                f"{path} has over {MAX_FILES:,} files. Fetch a part of it, or make an archive there first."
            )
        name = pending.pop()
        if name in seen or os.path.basename(name).startswith(OWN_PREFIX):  # `**` matches a folder and its files
            continue
        seen.add(name)
        inner = os.path.join(root, name)
        try:
            if _UNFINISHED_CHECKPOINT.search(name):
                listing.unfinished.append(name)
            elif os.path.isdir(inner) and not (name and os.path.islink(inner)):
                pending += (os.path.join(name, entry) for entry in os.listdir(inner))
            elif stat.S_ISREG((status := os.stat(inner)).st_mode):
                listing.sizes[name] = status.st_size
            else:
                listing.skipped.append(name)
        except OSError as error:
            if os.path.islink(inner):
                listing.skipped.append(name)
            elif not isinstance(error, FileNotFoundError | NotADirectoryError):  # or a run has just deleted it
                raise
    return listing
