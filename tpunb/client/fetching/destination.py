"""This machine's side of a fetch: where each file goes, and which local files may give way to it."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from tpunb.client.fetching.sources import Copy
from tpunb.files import disk, fetched, reading
from tpunb.files.fetched import Fetched
from tpunb.files.listing import Named
from tpunb.model.errors import TpunbError
from tpunb.model.units import format_bytes, list_some


class Destination:
    """The local folder that stands for the root of the hosts' listings."""

    def __init__(self, path: str, dest: str | os.PathLike[str] | None, named: Named) -> None:
        name = "." if named is Named.PATTERN else PurePosixPath(path).name
        if name in ("", "..", "~") and dest is None:
            raise TpunbError(
                f"{path} has no name to give the local copy. Say where it should go: %tpu_fetch {path} DEST."
            )
        target = Path(name if dest is None else os.path.expanduser(dest)).absolute()
        means_folder = dest is not None and (target.is_dir() or os.fspath(dest).endswith("/"))
        is_file = named is Named.FILE and not means_folder
        self.folder = target.parent if is_file else target
        self._file_name = target.name if is_file else None
        self._source, self._is_for_folder = os.path.normpath(path), named is Named.FOLDER
        self._record = fetched.read_record(self.folder)

    def place(self, name: str, host: int | None = None) -> Path:
        """Where a file goes, or where one host's version of it does."""
        local = self.folder / (self._file_name or name)
        return local if host is None else local.with_name(f"{local.stem}.host-{host}{local.suffix}")

    def plan(self, versions: Mapping[str, list[Copy]]) -> dict[Path, Copy]:
        """Says which copy goes to which local path. It raises if one would land outside the folder, or on another."""
        plan: dict[Path, Copy] = {}
        for name, copies in versions.items():
            for copy in copies:
                local = self.place(name, copy.host if len(copies) > 1 else None)
                if plan.setdefault(local, copy) is not copy:
                    raise TpunbError(f"Two different files would both become {local}. Fetch from one host at a time.")
        parents, inside = {local.parent for local in plan}, self.folder.resolve()
        if way_out := next((parent for parent in parents if not parent.resolve().is_relative_to(inside)), None):
            raise TpunbError(f"{way_out} leads out of {self.folder}, as through a link. Choose another destination.")
        folders = parents.union(*(parent.parents for parent in parents))
        if clash := next((local for local in plan if local in folders or local.is_dir()), None):
            raise TpunbError(
                f"{clash} would have to be both a file and a folder. Choose other hosts or another destination."
            )
        if clash := next((folder for folder in folders if folder.is_file()), None):
            raise TpunbError(f"{clash} is a file, where a folder is needed. Choose another destination.")
        return plan

    def is_fetched(self, local: Path) -> bool:
        return local in self._record and self._record[local].describes(local)

    def is_from_same_path(self, local: Path) -> bool:
        return self.is_fetched(local) and self._record[local].source == self._source

    def fetched_before(self) -> list[Path]:
        """What earlier fetches of the same path have brought."""
        return list(filter(self.is_from_same_path, self._record))

    def may_have_grown(self, local: Path, size: int) -> bool:
        return self.is_fetched(local) and self._record[local].size <= size

    def has_grown(self, local: Path, newer: Path) -> bool:
        """Whether `local` was fetched and is the start of `newer`, so that nothing is lost with it."""
        if not self.may_have_grown(local, newer.stat().st_size):
            return False
        pairs = zip(*(reading.spans_of(str(path), self._record[local].size) for path in (local, newer)))
        return all(reading.digest(old) == reading.digest(new) for old, new in pairs)

    @contextlib.contextmanager
    def staging(self, size: int) -> Iterator[Path]:
        """A hidden folder for files to arrive in. Other fetches to the same place wait meanwhile."""
        is_new = not self.folder.exists()
        self.folder.mkdir(parents=True, exist_ok=True)
        if is_new and self._is_for_folder:
            (self.folder / fetched.FOLDER_MARK).touch()
        with disk.locked(self.folder):
            for left in self.folder.glob(f"{fetched.STAGING_PREFIX}*"):  # by a kernel that was killed
                shutil.rmtree(left, ignore_errors=True)
            if size > (free := shutil.disk_usage(self.folder).free):
                raise TpunbError(
                    f"The files are {format_bytes(size)}, and {self.folder} has only {format_bytes(free)} free."
                )
            self._record = fetched.read_record(self.folder)
            with tempfile.TemporaryDirectory(prefix=fetched.STAGING_PREFIX, dir=self.folder) as staging:
                yield Path(staging)

    def take(self, arrived: Mapping[Path, Path], outdated: Collection[Path]) -> None:
        """Gives the files that have arrived their names, and deletes the outdated ones."""
        record = {local: one for local, one in self._record.items() if local not in outdated and one.describes(local)}
        try:
            for local, staged in arrived.items():
                local.parent.mkdir(parents=True, exist_ok=True)
                is_users = os.path.lexists(local) and local not in record  # it stays theirs, and so is still synced
                staged.replace(local)
                if not is_users:
                    record[local] = Fetched.of(local, self._source)
            for local in outdated:
                local.unlink(missing_ok=True)
        finally:
            if record != self._record:
                disk.write(self.folder, fetched.RECORD, fetched.format_record(self.folder, record))
                self._record = record


def refuse_to_replace(paths: Iterable[Path]) -> None:
    if names := sorted(os.path.relpath(path) for path in paths):
        raise TpunbError(
            f"This machine already has {list_some(names)}, with other contents. Nothing was written. Choose another "
            "destination, or add --overwrite."
        )
