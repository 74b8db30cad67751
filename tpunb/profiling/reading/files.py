"""Finds the traces at a path, and says what is wrong with one that can't be read."""

from __future__ import annotations

import gzip
import json
import re
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from tpunb.model.errors import TpunbError
from tpunb.model.units import format_bytes
from tpunb.profiling.notes import Unreadable
from tpunb.profiling.reading.trace_json import read_trace_json
from tpunb.profiling.reading.xplane import read_xplane
from tpunb.profiling.trace import Trace

SESSION_FORMAT = "%Y_%m_%d_%H_%M_%S"
MOST_BYTES = 2**31 - 1  # which is all that protobuf reads
_SUFFIXES = (".xplane.pb", ".trace.json.gz", ".trace.json")  # the fullest first
# Each host names its directory by the second at which it stopped tracing, so one session can have several.
_SAME_SESSION_SECONDS = 60
_KINDS = f"{', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}"


@dataclass(frozen=True)
class Session:
    files: list[Path]  # one for each host
    others: int = 0  # how many directories of older sessions there are


def find_session(path: Path) -> Session:
    """The file at `path`, or the files of the newest session under it."""
    if not path.exists():
        raise TpunbError(f"There is no {path} on this machine. Give a profiler's log directory, or a {_KINDS} file.")
    if not path.is_dir():
        return Session([path])
    directories: dict[Path, dict[str, Path]] = {}
    found = [file for file in path.rglob("*") if file.name.endswith(_SUFFIXES) and not file.name.startswith(".")]
    for suffix in _SUFFIXES:
        for file in found:
            if file.name.endswith(suffix) and file.is_file():
                directories.setdefault(file.parent, {}).setdefault(_host_name(file), file)
    if not directories:
        raise TpunbError(f"There is no {_KINDS} file under {path}. Give the directory that the profiler wrote to.")
    times = {directory: _time_of(directory) for directory in directories}
    latest, files, others = max(times.values()), dict[tuple[Path, str], Path](), 0
    for directory in sorted(directories, key=lambda directory: (times[directory], directory), reverse=True):
        hosts = {(directory.parent, host): file for host, file in directories[directory].items()}
        if latest - times[directory] > _SAME_SESSION_SECONDS or hosts.keys() & files.keys():
            others += 1
        else:
            files |= hosts
    return Session(sorted(files.values(), key=_natural_order), others)


def _natural_order(file: Path) -> list[str]:
    """Has host 10 come after host 9."""
    return [re.sub(r"[0-9]+", lambda number: number[0].zfill(20), part) for part in (file.name, str(file))]


def _host_name(file: Path) -> str:
    return re.sub(r"(\.xplane)?\.pb$|(\.trace)?\.json(\.gz)?$", "", file.name)


def _time_of(directory: Path) -> float:
    try:
        return time.mktime(time.strptime(directory.name, SESSION_FORMAT))
    except ValueError:
        return directory.stat().st_mtime


def read_file(file: Path) -> list[Trace]:
    """Returns a trace for each host in the file."""
    again = "Copy it again, or take another profile."
    try:
        if file.name.endswith(".pb"):
            return [read_xplane(_contents(file), _host_name(file))]
        if file.name.endswith((".json", ".json.gz")):
            return read_trace_json(_contents(file), _host_name(file))
        raise Unreadable(f"its name doesn't end in {_KINDS}. Give such a file, or the profiler's log directory.")
    except Unreadable as error:
        cause = str(error)
    except EOFError:
        cause = f"it is truncated: its compressed data ends early. {again}"
    except (gzip.BadGzipFile, zlib.error):
        cause = f"it is damaged, or not compressed with gzip as its name says. {again}"
    except OSError as error:
        cause = f"{error.strerror or error}."
    except json.JSONDecodeError as error:
        cause = f"it is truncated, or is not JSON ({error.msg}, at character {error.pos:,}). {again}"
    except DecodeError:
        cause = f"it is truncated, or is not an XPlane protobuf. {again}"
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it is damaged, or is not a trace by JAX or xprof ({str(error)[:80]}). {again}"
    raise TpunbError(f"Can't read the profile {file}: {cause}")


def _contents(file: Path) -> bytes:
    too_large = Unreadable(f"it has more than {format_bytes(MOST_BYTES)}. Profile fewer steps.")
    if file.stat().st_size > MOST_BYTES:
        raise too_large
    if file.suffix == ".gz":
        with gzip.open(file) as stream:
            data = stream.read(MOST_BYTES)
            if stream.read(1):
                raise too_large
    else:
        data = file.read_bytes()
    if not data:
        raise Unreadable("it is empty. The profiler writes it when tracing stops, so wait for that or take another.")
    return data
