"""Keeps the hosts' copy of the synced files current."""

from __future__ import annotations

import codecs
import os
import re
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tpunb.client.display import frontend
from tpunb.client.session.session import Session
from tpunb.client.sync.project import Project
from tpunb.client.sync.selection import Selection, select
from tpunb.files.synced import SyncedCode, SyncedPath
from tpunb.model.errors import TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.model.units import list_some
from tpunb.ops.sync import SyncCode
from tpunb.protocol.notebook import FindGoingRun, RememberSync, SyncSettings
from tpunb.provenance.sources import SyncedFiles

_SETTLED_SECONDS = 2.0  # a file can change twice within one tick of its clock
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32",  # first, as it begins like the mark of UTF-16
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_WHOLE_EVERY = 20  # updates; the controller keeps all since the last whole one, to give them to fresh workers


class _File(NamedTuple):
    stamp: object  # stays equal while the file does; None if that can't be told
    data: bytes
    problem: str | None  # why it can't be sent


class Watcher:
    """A session's `edits`."""

    def __init__(self, session: Session, settings: SyncSettings) -> None:
        self._session = session
        self._take(settings)
        self._read: dict[str, _File] = {}
        self._sent: dict[str, bytes] = {}
        self._updates = 0  # since the hosts were last sent everything
        self._must_send = True  # even if no file has changed
        self._stale: list[str] = []  # the hosts' messages about modules that run older code
        self._start_id = session.info.start_id
        self._told_of: str | None = None  # the run for which the user knows that edits wait
        self._known_broken: dict[str, str] = {}  # the message for each file that can't be sent
        self._just_told: set[str] = set()  # those of them that the latest `send` has warned of

    def _take(self, settings: SyncSettings) -> None:
        self.settings = settings
        self._projects = {path.number: Project(Path(path.path)) for path in settings.paths}

    def follow(self, paths: Sequence[SyncedPath], limit: int) -> Selection:
        """From the next `send` on, syncs these paths. If they hold too much, it raises and changes nothing."""
        selection = select({path.number: Project(Path(path.path)) for path in paths}, limit)
        self._change(SyncSettings(tuple(paths), limit))
        return selection

    def turn_off(self) -> None:
        self._change(SyncSettings(self.settings.paths, self.settings.limit, is_on=False))

    def _change(self, settings: SyncSettings) -> None:
        if settings != self.settings:
            self._session.remote.call(RememberSync(settings))
            self._take(settings)
            self._must_send = True

    def send(self, reloads: bool, is_for_run: bool = False, code: str | None = None) -> str | None:
        """Sends what has changed, and warns of files that the hosts can't use.

        Nothing is sent while a run is going, so that it and its retries keep their files. This then returns its name.
        `code` is the cell that is about to run.
        """
        if not self.settings.is_on:
            return None
        selection = select(self._projects, self.settings.limit)
        self._read = {name: self._read_file(name, *place) for name, place in selection.chosen.items()}
        changes: dict[str, bytes | None] = dict.fromkeys(self._sent.keys() - self._read.keys())
        for name, file in self._read.items():
            if not file.problem and self._sent.get(name) != file.data:
                changes[name] = file.data
        if (changes or self._must_send) and (run := self._session.remote.call(FindGoingRun())):
            return self._wait_for(run, bool(changes), is_for_run)
        if outgrown := sorted(os.path.relpath(path) for name, path in selection.outgrown.items() if name in changes):
            _warn(
                [f"There is no longer room to sync {list_some(outgrown)}. To send a file anyway, run %tpu_sync PATH."]
            )
        if self._start_id != self._session.info.start_id:  # fresh processes import the latest
            self._start_id, self._stale = self._session.info.start_id, []
        if changes or self._must_send:
            self._send_changes(changes, reloads)
        # A broken file is told of once, and again only while it may matter. `warn_of_imports` does that for a script.
        broken, words = self._broken(), set(re.findall(r"\w+", code or ""))
        self._just_told = {
            name
            for name, text in broken.items()
            if self._known_broken.get(name) != text or (reloads and (name in self._sent or Path(name).stem in words))
        }
        self._known_broken = broken
        _warn([*dict.fromkeys(broken[name] for name in sorted(self._just_told)), *self._stale])
        return None

    def _broken(self) -> dict[str, str]:
        effects = {True: "The hosts keep its last good version", False: "It is not synced"}
        files = self._read.items()
        return {name: f"{file.problem} {effects[name in self._sent]}." for name, file in files if file.problem}

    def warn_of_imports(self, script: str, module: str | None) -> None:
        """Tells again of the broken files that this synced script may import."""
        if untold := {name: text for name, text in self._known_broken.items() if name not in self._just_told}:
            synced = SyncedFiles({name: file.data for name, file in self._read.items()}, self.settings.paths)
            used = synced.reached_from([synced.original(script)], modules=[module] if module else [])
            _warn(list(dict.fromkeys(text for name, text in untold.items() if synced.original(name) in used)))

    def _wait_for(self, run: str, has_edits: bool, is_for_run: bool) -> str:
        if is_for_run:  # or it would start without the edits, if that run ends in the next moment
            raise TpunbError(f"The run {run} is still going. End it with %tpu_stop, or wait with %tpu_watch.")
        if has_edits and self._told_of != run:
            self._told_of = run
            _warn([f"The run {run} keeps the files that it started with. Edits reach the hosts once it has ended."])
        return run

    def code(self) -> SyncedCode | None:
        """The files as they are now, or as they were when syncing was turned off. It sends nothing."""
        files = self._present_files()
        return SyncedCode.of(files, self.settings.paths) if files else None

    def files(self, for_job: bool = False) -> SyncedFiles:
        """The files that the hosts have, or those that `code` gives."""
        return SyncedFiles(self._present_files() if for_job else self._sent, self.settings.paths)

    def _present_files(self) -> dict[str, bytes]:
        if not self.settings.is_on:
            return dict(self._sent)
        chosen = select(self._projects, self.settings.limit).chosen
        return {name: self._read_file(name, *place).data for name, place in chosen.items()}

    def problem_with(self, name: str) -> str | None:
        """Why the latest `send` could not send this file, if it couldn't."""
        return self._read[name].problem if name in self._read else None

    def _read_file(self, name: str, path: str, status: os.stat_result) -> _File:
        stamp, old = (status.st_mtime_ns, status.st_ctime_ns, status.st_size), self._read.get(name)
        if old and old.stamp == stamp:
            return old
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            return _File(None, b"", f"Can't read {path}: {error.strerror}.")
        problem = old.problem if old and old.data == data else _syntax_error(path, data)
        return _File(stamp if time.time() - status.st_ctime > _SETTLED_SECONDS else None, data, problem)

    def _send_changes(self, changes: dict[str, bytes | None], reloads: bool) -> None:
        files = {name: data for name, data in (self._sent | changes).items() if data is not None}
        updates, is_whole = self._updates, self._updates % _WHOLE_EVERY == 0
        # If this is interrupted, nobody knows how much of it the hosts have. The next time they get everything.
        self._updates, self._must_send = 0, True
        reports = self._session.run(
            SyncCode({**files} if is_whole else changes, self.settings.paths, is_whole, reloads)
        )
        self._sent, self._updates = files, updates + 1
        self._must_send = any(report.is_behind for report in reports.values())
        self._stale = _by_hosts({rank: report.stale for rank, report in reports.items()})
        _warn(_by_hosts({rank: (report.warning,) for rank, report in reports.items() if report.warning}))


def _by_hosts(messages: dict[int, tuple[str, ...]]) -> list[str]:
    return [f"[{name_ranks(ranks)}] {text}" for texts, ranks in group_by_value(messages).items() for text in texts]


def _warn(lines: list[str]) -> None:
    frontend.write("stderr", "".join(f"{line}\n" for line in lines))


def _syntax_error(path: str, data: bytes) -> str | None:
    if not path.endswith(".py"):
        return None
    for mark, encoding in _WIDE_ENCODINGS.items():
        if data.startswith(mark):
            return f"{os.path.relpath(path)} is saved as {encoding}, which Python can't read. Save it as UTF-8."
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(data, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None), getattr(error, "msg", error)
        return f"{os.path.relpath(path)} has a syntax error{f' on line {line}' if line else ''}: {cause}."
    return None
