"""A worker's copy of everything that is synced."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tpunb.files import disk
from tpunb.files.synced import DirectoryId, SyncedCode, SyncedPath, import_roots, number_in
from tpunb.files.working_copy import WorkingCopy
from tpunb.model.units import list_some


class Mirror:
    """Keeps the files in `directory`, from which they are imported, and also in the worker's working directory."""

    def __init__(self, directory: Path, working_directory: Path) -> None:
        self.directory = directory
        self.files: dict[str, bytes] = {}
        self._paths: dict[int, SyncedPath] = {}  # the first to import from comes first
        self._code: SyncedCode | None = None
        self._working_copy = WorkingCopy(working_directory)
        self._own_directory = DirectoryId.of(working_directory)
        self._placed: dict[str, bytes] = {}  # the files of the working directory, by their places in it
        self._blocked: set[str] = set()  # the places where the host has something else

    @property
    def import_roots(self) -> list[str]:
        return import_roots(self._paths.values())

    @property
    def paths(self) -> list[SyncedPath]:
        return list(self._paths.values())

    def code(self) -> SyncedCode | None:
        if self._code is None and self.files:
            self._code = SyncedCode.of(self.files, self._paths.values())
        return self._code

    def changes_in(self, files: Mapping[str, bytes | None], is_whole: bool) -> dict[str, bytes | None]:
        """Those of `files` that are news. None deletes a file. With `is_whole`, so does leaving it out."""
        wanted = (dict.fromkeys(self.files) if is_whole else {}) | dict(files)
        return {name: data for name, data in wanted.items() if data != self.files.get(name)}

    def update(self, changes: Mapping[str, bytes | None], paths: Sequence[SyncedPath]) -> str | None:
        """Returns a warning if the working directory could not be brought up to date."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with disk.locked(self.directory):
            for name, data in changes.items():
                self._change(name, data)
        self._paths, self._code = {path.number: path for path in paths}, None
        for name in changes:
            path = self._paths.get(number_in(name))
            if path and path.notebook_directory.machine == self._own_directory.machine:  # a script imports the original
                with contextlib.suppress(OSError):  # a directory that we can't write has no bytecode of ours
                    disk.forget_bytecode(Path(path.original(name)))
        wanted = {place: data for name, data in self.files.items() if (place := self._place_of(name))}
        places = self._placed.keys() | wanted.keys()
        return self._place(wanted, [place for place in places if wanted.get(place) != self._placed.get(place)])

    def retry_blocked(self) -> str | None:
        """Looks again at the files that could not be put into the working directory. Returns a warning of them."""
        return self._place(self._placed, set(self._blocked))

    def locate(self, name: str) -> Path:
        """Where to run a synced file from. What it writes beside itself should outlast the worker, if it can."""
        path = self._paths[number_in(name)]
        if path.notebook_directory == self._own_directory:
            return Path(path.original(name))
        place = path.place(name)
        if place is None or self.has_other_code_in_the_way:
            return self.directory / name
        return self._working_copy.directory / place

    def copies_of_originals(self) -> dict[str, Path]:
        """For each file whose original is on this very machine, its copy here, by the original's real path."""
        machine = self._own_directory.machine
        own = {number: path for number, path in self._paths.items() if path.notebook_directory.machine == machine}
        found = ((path, name) for name in self.files if (path := own.get(number_in(name))))
        return {os.path.realpath(path.original(name)): self.directory / name for path, name in found}

    @property
    def has_other_code_in_the_way(self) -> bool:
        """Whether an import from the working directory might not get the synced code."""
        return any(place.endswith(".py") for place in self._blocked)

    def _change(self, name: str, data: bytes | None) -> None:
        if data is None:
            disk.delete(self.directory, name)
            del self.files[name]
        else:
            disk.make_way(self.directory, name)  # nothing in this directory is the user's own
            disk.write(self.directory, name, data)
            self.files[name] = data

    def _place_of(self, name: str) -> str | None:
        path = self._paths[number_in(name)]
        return None if path.notebook_directory == self._own_directory else path.place(name)

    def _place(self, wanted: dict[str, bytes], changed: Iterable[str]) -> str | None:
        changes = {place: wanted.get(place) for place in changed}
        if not changes:
            return None
        try:
            blocked = self._working_copy.update(changes)
        except OSError as error:
            self._blocked |= changes.keys()
            return (
                f"Can't copy synced files to the working directory: {error.strerror}. Imports get the synced code, "
                "but relative paths don't lead to it."
            )
        self._placed, self._blocked = wanted, self._blocked - changes.keys() | set(blocked)
        if not blocked:
            return None
        return (
            f"The working directory has its own {list_some(sorted(blocked))}, which tpunb won't replace. Imports get "
            "the synced code, but a relative path opens the host's own file. To use yours, delete it there."
        )
