"""Keeps the hosts' copy of a project's modules current."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

from tpunb.client.display import frontend
from tpunb.client.session.session import Session
from tpunb.client.sync.project import Project
from tpunb.model.errors import TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.model.units import count_of, format_bytes, parse_bytes
from tpunb.ops.sync import SyncCode

MAX_BYTES = "20MiB"
_SETTLED_SECONDS = 2.0  # a file can change twice within one tick of its clock
_WHOLE_EVERY = 20  # updates; the controller keeps all since the last whole one, to give them to fresh workers


class _Watcher:
    """Calling it sends what has changed, and warns of files that the hosts can't use."""

    def __init__(self, session: Session, projects: list[Project], limit: int) -> None:
        self._session, self._projects, self._limit = session, projects, limit
        self._roots = [f"{n}/{root}" for n, project in enumerate(projects) for root in project.import_roots()]
        self._read: dict[str, tuple[object, bytes, str | None]] = {}  # its status, its data and its syntax error
        self._not_reloaded: list[str] = []
        self._start_id = session.info.start_id
        self._updates = 0
        self.sent: dict[str, bytes] | None = None

    def _scan(self) -> None:
        found = {}
        for number, project in enumerate(self._projects):
            for name, path in project.files():
                try:
                    found[f"{number}/{name}"] = path, os.stat(path)
                except FileNotFoundError:
                    continue
        if (size := sum(status.st_size for _, status in found.values())) > self._limit:
            largest = sorted(found.values(), key=lambda pair: -pair[1].st_size)[:3]
            named = ", ".join(f"{path} ({format_bytes(status.st_size)})" for path, status in largest)
            raise TpunbError(
                f"The files to sync are {format_bytes(size)}, over the limit of {format_bytes(self._limit)}. "
                f"The largest are {named}. List them in .gitignore, or raise the limit with %tpu_sync --max-bytes."
            )
        self._read = {name: self._read_file(name, *place) for name, place in found.items()}

    def _read_file(self, name: str, path: str, status: os.stat_result) -> tuple[object, bytes, str | None]:
        stamp, old = (status.st_mtime_ns, status.st_ctime_ns, status.st_size), self._read.get(name)
        if old and old[0] == stamp:
            return old
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            return None, b"", f"Can't read {path}: {error.strerror}."
        problem = old[2] if old and old[1] == data else _syntax_error(path, data)
        return stamp if time.time() - status.st_ctime > _SETTLED_SECONDS else None, data, problem

    def __call__(self) -> None:
        self._scan()
        sent = self.sent or {}
        changes: dict[str, bytes | None] = dict.fromkeys(sent.keys() - self._read.keys())
        changes |= {name: data for name, (_, data, bad) in self._read.items() if not bad and sent.get(name) != data}
        if self._start_id != self._session.info.start_id:  # fresh processes import the latest
            self._start_id, self._not_reloaded = self._session.info.start_id, []
        if changes or self.sent is None:
            self._send(changes)
        broken = [
            f"{bad} {'The hosts keep its last good version' if name in sent else 'It is not synced'}."
            for name, (_, _, bad) in self._read.items()
            if bad
        ]
        frontend.write("stderr", "".join(f"{text}\n" for text in broken + self._not_reloaded))

    def _send(self, changes: dict[str, bytes | None]) -> None:
        files = {name: data for name, data in ((self.sent or {}) | changes).items() if data is not None}
        is_whole = self._updates % _WHOLE_EVERY == 0
        replies = self._session.run(SyncCode({**files} if is_whole else changes, self._roots, is_whole))
        self.sent, self._updates = files, self._updates + 1
        groups = group_by_value(replies).items()
        self._not_reloaded = [f"[{name_ranks(ranks)}] {text}" for texts, ranks in groups for text in texts]


def _syntax_error(path: str, data: bytes) -> str | None:
    try:
        if path.endswith(".py"):
            with warnings.catch_warnings(action="ignore"):
                compile(data, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
        return f"{os.path.relpath(path)} has a syntax error on line {line}: {cause}."
    return None


def start(session: Session, paths: Iterable[str | os.PathLike[str]], max_bytes: str | int) -> None:
    projects = [Project(Path(os.path.abspath(os.path.expanduser(path)))) for path in paths]
    watcher = _Watcher(session, projects, parse_bytes(max_bytes))
    watcher()
    session.sync_code, sent = watcher, watcher.sent or {}
    size = format_bytes(sum(map(len, sent.values())))
    frontend.write("stdout", f"Synced {count_of(len(sent), 'file')} ({size}). Changes follow before each cell.\n")
