"""Changes which paths a session syncs."""

from __future__ import annotations

import dataclasses
import os
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path

from tpunb.client.display import frontend
from tpunb.client.session.session import Session
from tpunb.client.sync.project import Project
from tpunb.client.sync.selection import Selection
from tpunb.client.sync.watcher import Watcher
from tpunb.files.places import refuse_url
from tpunb.files.synced import DirectoryId, SyncedPath
from tpunb.model.errors import TpunbError
from tpunb.model.units import list_some, parse_bytes
from tpunb.protocol.notebook import ReadSync, SyncSettings

MAX_BYTES = "20MiB"


def watcher_of(session: Session) -> Watcher:
    if not isinstance(session.edits, Watcher):
        session.edits = Watcher(session, SyncSettings((), parse_bytes(MAX_BYTES), is_on=False))
    return session.edits


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def sync(session: Session, paths: Iterable[str | os.PathLike[str]], max_bytes: str | int | None) -> None:
    wanted = []
    for path in paths:
        refuse_url(path, "%tpu_sync")
        wanted.append(describe(absolute(path)))
    selection = add(session, wanted, None if max_bytes is None else parse_bytes(max_bytes))
    if run := watcher_of(session).send(reloads=True):
        frontend.write("stdout", f"Will sync {selection.describe_chosen()} once the run {run} has ended.\n")
    else:
        frontend.write("stdout", f"Synced {selection.describe_chosen()}. Changes follow before each cell.\n")
    frontend.write("stdout", selection.describe_left_out())


def describe(path: Path) -> SyncedPath:
    """How a path is synced from the notebook's present directory. `add` gives it its number."""
    if not path.exists():
        raise TpunbError(f"There is no {path} to sync. Name a directory or a file of this machine.")
    here = Path.cwd()
    return SyncedPath(0, str(path), tuple(Project(path).import_roots()), DirectoryId.of(here), (str(here),))


def add(session: Session, wanted: Sequence[SyncedPath], limit: int | None) -> Selection:
    """Adds to the synced paths. The new ones come first among the directories to import from.

    After syncing has been turned off, they take the place of the earlier ones.
    """
    watcher = watcher_of(session)
    before = watcher.settings
    kept = {path.path: path for path in before.paths if before.is_on}
    paths: dict[str, SyncedPath] = {}
    for path in wanted:
        if known := kept.get(path.path):
            roots = tuple(dict.fromkeys([*path.import_roots, *known.import_roots]))
            bases = tuple(dict.fromkeys([*path.bases, *known.bases]))
            paths[path.path] = dataclasses.replace(path, number=known.number, import_roots=roots, bases=bases)
        else:
            paths.setdefault(path.path, dataclasses.replace(path, number=len(kept.keys() | paths.keys())))
    paths |= {name: path for name, path in kept.items() if name not in paths}
    limit = limit or (before.limit if before.is_on else parse_bytes(MAX_BYTES))
    selection = watcher.follow(list(paths.values()), limit)
    if dropped := [path.path for path in before.paths if path.path not in paths]:
        frontend.write("stderr", f"As syncing was off, this takes the place of {list_some(dropped)} on the hosts.\n")
    return selection


def resume(session: Session) -> None:
    """Goes on syncing what an earlier notebook has synced to this connection, or says why it can't."""
    settings = session.remote.call(ReadSync())
    if settings is None:
        return
    names = list_some([path.path for path in settings.paths])
    machines = {path.notebook_directory.machine for path in settings.paths}
    is_here = machines == {socket.gethostname()} and all(os.path.exists(path.path) for path in settings.paths)
    session.edits = Watcher(session, dataclasses.replace(settings, is_on=settings.is_on and is_here))
    if settings.is_on and is_here:
        frontend.write("stdout", f"Still syncing {names}.\n")
    elif settings.is_on:
        frontend.write(
            "stderr",
            f"The hosts have code from {names} on {list_some(sorted(machines))}, which this notebook can't reach. "
            "They keep that version, and get no edits until you run %tpu_sync.\n",
        )
