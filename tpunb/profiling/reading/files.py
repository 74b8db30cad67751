"""Finds the traces at a path, and says what is wrong with one that can't be read."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import time
import zlib
from collections.abc import Iterator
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
# Browsers and file managers put such words as ` (1)` or ` copy` before any dot in a name.
_COPY = r"(?: ?\([0-9]+\)|(?: -)? copy(?: [0-9]+)?)*"
_TRACE_NAME = re.compile(
    rf"(?P<host>[^.].*?){_COPY}\.(?:(?P<xplane>xplane){_COPY}\.pb|trace{_COPY}\.json){_COPY}(?:\.gz)?(?:\.[0-9]+)?",
    re.I,
)
# Each host names its directory by the second at which it stopped tracing, so one session can have several.
_SAME_SESSION_SECONDS = 60
_SAME_MACHINE_SECONDS = 2
_KINDS = ".xplane.pb, .trace.json.gz or .trace.json"


@dataclass(frozen=True)
class Session:
    # One for each host, unless there are copies, or several sessions that only their contents tell apart.
    files: list[Path]
    others: int = 0  # how many directories of older sessions there are


def find_session(path: Path) -> Session:
    """The file at `path`, or the files of the newest session under it."""
    if not os.path.exists(path):
        raise TpunbError(f"There is no {path} on this machine. Give a profiler's log directory, or a {_KINDS} file.")
    if not path.is_dir():
        return Session([path])
    directories = dict(_directories_with_traces(path))
    if not directories:
        raise TpunbError(f"There is no {_KINDS} file under {path}. Give the directory that the profiler wrote to.")
    times = {directory: _time_of(directory) for directory in directories}
    newest_first = sorted(directories, key=lambda directory: (times[directory], directory), reverse=True)
    latest, chosen = times[newest_first[0]], list[Path]()
    for directory in newest_first:
        age = latest - times[directory]
        namesakes = [one for one in chosen if directories[one].keys() & directories[directory]]
        # Processes on one machine have one name, but they stop together and need a log directory each.
        is_repeat = any(age > _SAME_MACHINE_SECONDS or one.parent == directory.parent for one in namesakes)
        if is_repeat or age > _SAME_SESSION_SECONDS:
            chosen = [one for one in chosen if latest - times[one] <= age / 2]  # the rest are nearer to this older one
            break
        chosen.append(directory)
    files = [file for directory in chosen for same in directories[directory].values() for file in same]
    return Session(sorted(files, key=_natural_order), len(directories) - len(chosen))


def _directories_with_traces(root: Path) -> Iterator[tuple[Path, dict[str, list[Path]]]]:
    """Gives each one with each host's files of the fullest kind. It follows links, and passes over hidden names."""
    visited = set()
    for directory, inner, names in os.walk(root, followlinks=True):
        is_new = (real := os.path.realpath(directory)) not in visited
        visited.add(real)
        inner[:] = sorted(name for name in inner if is_new and not name.startswith("."))
        kinds: dict[str, dict[bool, list[Path]]] = {}
        for name in names if is_new else ():
            if (found := _TRACE_NAME.fullmatch(name)) and Path(directory, name).is_file():
                kinds.setdefault(found["host"], {}).setdefault(bool(found["xplane"]), []).append(Path(directory, name))
        if kinds:
            yield Path(directory), {host: files[max(files)] for host, files in kinds.items()}


def _natural_order(file: Path) -> list[str]:
    """Has host 10 come after host 9, and `host-0` before `host-0-rank-1`."""
    return [re.sub(r"[0-9]+", lambda number: number[0].zfill(20), part) for part in (_host_name(file), str(file))]


def _host_name(file: Path) -> str:
    found = _TRACE_NAME.fullmatch(file.name)
    return found["host"] if found else re.sub(r"(?i)\.(pb|json)\b.*", "", file.name)


def _time_of(directory: Path) -> float:
    try:
        return time.mktime(time.strptime(directory.name, SESSION_FORMAT))
    except ValueError:
        return directory.stat().st_mtime


def read_file(file: Path) -> list[Trace]:
    """Returns a trace for each host in the file."""
    again = "Copy it again, or take another profile."
    try:
        if re.search(r"(?i)\.pb\b(?!.*\.json)", file.name):
            return [read_xplane(_contents(file), _host_name(file))]
        if re.search(r"(?i)\.json\b|\.gz$", file.name):
            return read_trace_json(_contents(file), _host_name(file))
        raise Unreadable(f"its name doesn't end in {_KINDS}. Give such a file, or the profiler's log directory.")
    except Unreadable as error:
        cause = str(error)
    except EOFError:
        cause = f"it is truncated: its compressed data ends early. {again}"
    except (gzip.BadGzipFile, zlib.error):
        cause = f"its compressed data is damaged. {again}"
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
    data = file.read_bytes()
    if data.startswith(b"\x1f\x8b"):  # the name can't tell, as browsers unpack a download and keep its name
        with gzip.open(io.BytesIO(data)) as stream:
            data = stream.read(MOST_BYTES)
            if stream.read(1):
                raise too_large
    if not data:
        raise Unreadable("it is empty. The profiler writes it when tracing stops, so wait for that or take another.")
    return data
