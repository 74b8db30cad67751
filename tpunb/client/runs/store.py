"""Runs on disk: one append-only file each."""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
from pathlib import Path
from urllib.parse import quote, unquote

from tpunb.files.places import refuse_url
from tpunb.model.errors import TpunbError
from tpunb.run_log.entries import Header, encode_entry
from tpunb.run_log.history import check_header, entries
from tpunb.run_log.summary import Summary, read_without_bulk, skim


def directory() -> Path:
    place = os.getenv("TPUNB_RUNS") or ".tpunb/runs"
    refuse_url(place, "TPUNB_RUNS")
    return Path(os.path.expanduser(place)).absolute()


def name_of(path: Path) -> str:
    """The name of the run that would be stored at `path`."""
    return unquote(path.stem)


def create(header: Header, folder: Path | None = None) -> tuple[Path, Header]:
    """Starts a file. If the name is taken, the run gets the next of `name-2`, `name-3` and so on."""
    name, folder = header["name"], folder or directory()
    if not isinstance(name, str) or not re.fullmatch(r"\S(.*\S)?", name) or not name.isprintable():
        raise TpunbError(f"{name!r} can't name a run. Use printable text without spaces at its ends.")
    if len(quote(name, safe="")) > 200:
        raise TpunbError(f"The run's name {name[:30]!r}… is too long for a file. Shorten it.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            header = header | {"name": name if number == 1 else f"{name}-{number}"}
            path = folder / f"{quote(header['name'], safe='')}.jsonl"
            try:
                with path.open("xb") as file:
                    file.write(encode_entry(header))
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise TpunbError(f"Can't store runs in {folder}: {error.strerror}. Set TPUNB_RUNS to another.") from None
    return path, header


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        header = next(entries([file.readline()]), {})
    check_header(header, str(path))
    return header


def holds(path: Path, run_id: str) -> bool:
    """Whether `path` is the file of this run, or one so damaged that it is no run's."""
    try:
        return read_header(path)["id"] == run_id
    except TpunbError:
        return True
    except FileNotFoundError:
        return False


def summary(path: Path, header: Header) -> Summary:
    try:
        status = path.stat()
        return _summary(path, header["ranks"], status.st_size, status.st_mtime_ns)
    except OSError:  # it has gone since it was listed
        return skim(b"", 1)


@functools.lru_cache(maxsize=8192)
def _summary(path: Path, ranks: int, size: int, modified: int) -> Summary:
    with path.open("rb") as file:
        return skim(read_without_bulk(file), ranks)


def stored() -> list[tuple[Path, Header]]:
    """The path and the header of each stored run, the oldest first.

    A file that can't be read is named, and hides no other.
    """
    found = []
    for path in directory().glob("*.jsonl"):
        try:
            found.append((path, read_header(path)))
        except (TpunbError, OSError) as error:
            print(f"Skipped a file. {error}", file=sys.stderr)
    return sorted(found, key=lambda pair: pair[1]["time"])
