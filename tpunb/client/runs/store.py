"""Runs on disk: one append-only file each."""

from __future__ import annotations

import itertools
import os
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tpunb.model.errors import TpunbError
from tpunb.run_log.entries import encode_entry
from tpunb.run_log.history import check_header, entries


def directory() -> Path:
    return Path(os.getenv("TPUNB_RUNS") or ".tpunb/runs").expanduser().absolute()


def create(header: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Starts a file. If the name is taken, the run gets the next of `name-2`, `name-3` and so on."""
    name = header["name"]
    if not isinstance(name, str) or not re.fullmatch(r"\S(.*\S)?", name) or not name.isprintable():
        raise TpunbError(f"{name!r} can't name a run. Use printable text without spaces at its ends.")
    if len(quote(name, safe="")) > 200:
        raise TpunbError(f"The run's name {name[:30]!r}… is too long for a file. Shorten it.")
    try:
        directory().mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            header = header | {"name": name if number == 1 else f"{name}-{number}"}
            path = directory() / f"{quote(header['name'], safe='')}.jsonl"
            try:
                with path.open("xb") as file:
                    file.write(encode_entry(header))
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise TpunbError(f"Can't store runs in {directory()}: {error.strerror}. Set TPUNB_RUNS to another.") from None
    return path, header


def read_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        header = next(entries([file.readline()]), {})
    check_header(header, str(path))
    return header


def stored() -> list[tuple[Path, dict[str, Any]]]:
    """Oldest first. A file that can't be read is named, and hides no other."""
    found = []
    for path in directory().glob("*.jsonl"):
        try:
            found.append((path, read_header(path)))
        except (TpunbError, OSError) as error:
            print(f"Skipped a file. {error}", file=sys.stderr)
    return sorted(found, key=lambda pair: pair[1]["time"])
