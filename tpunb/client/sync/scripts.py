"""Finds the script that `%tpu_run` names, and syncs it with what it needs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tpunb.client.display import frontend
from tpunb.client.session.session import Session
from tpunb.client.sync import syncing
from tpunb.client.sync.project import Project, TooMuchToSync
from tpunb.client.sync.selection import SMALL_FILE_BYTES, Selection
from tpunb.files.places import refuse_url
from tpunb.files.synced import SyncedPath
from tpunb.model.errors import HostLostError, TpunbError
from tpunb.ops.scripts import FindScript
from tpunb.protocol.notebook import FindGoingRun
from tpunb.scripts.script import Script


def prepare(
    session: Session, script: str | os.PathLike[str], args: Iterable[object], is_module: bool, connect_line: str
) -> Script:
    if isinstance(args, str):
        raise TpunbError(f"args is the one string {args!r}. Give a list with a string for each word.")
    target, words = os.fspath(script), tuple(map(str, args))
    refuse_url(target, "%tpu_run")
    if is_module and not all(part.isidentifier() for part in target.split(".")):
        raise TpunbError(f"{target!r} is not a module's name, such as package.train. To run a file, leave out -m.")
    if not is_module and target.endswith(".ipynb"):
        raise TpunbError(f"{target} is a notebook. Make a script of it first: jupyter nbconvert --to script.")
    local = _local_module(target) if is_module else _local_file(target)
    before = syncing.watcher_of(session).settings
    named = [syncing.describe(path) for path in _files_named_in(words)]
    if local is None:
        name, selection = None, syncing.add(session, named, None) if named else None
    else:
        name, selection = _sync_around(session, local, is_module, named)
    watcher = syncing.watcher_of(session)
    watcher.send(reloads=False, is_for_run=True)
    if name and (problem := watcher.problem_with(name)):
        raise TpunbError(f"{problem} Nothing was run.")
    if name and local:
        session.sent_code.append(local.read_text(errors="replace"))
        watcher.warn_of_imports(name, target if is_module else None)
    elif not session.remote.call(FindGoingRun()):  # which the start reports
        with contextlib.suppress(HostLostError):  # so it does this, unless it starts new workers
            session.run(FindScript(target, is_module))
    if selection and {path.path for path in watcher.settings.paths} != {path.path for path in before.paths}:
        frontend.write("stdout", f"Synced {selection.describe_chosen()}.\n{selection.describe_left_out()}")
    return Script(target, words, is_module, name, connect_line)


def _local_file(target: str) -> Path | None:
    path = syncing.absolute(target)
    path = path / "__main__.py" if os.path.isdir(path) else path
    return path if target and os.path.isfile(path) else None


def _local_module(name: str) -> Path | None:
    stems = [Path.cwd().joinpath(root, *name.split(".")) for root in ("", "src")]
    return next(
        (path for stem in stems for path in (stem / "__main__.py", stem.with_suffix(".py")) if path.is_file()), None
    )


def _files_named_in(words: Iterable[str]) -> list[Path]:
    """The small files below this directory that a command line names, as in `--config=a.yaml` or `config.py:small`."""
    parts = {part for word in words for part in re.split(r"[=:,]", word) if not os.path.isabs(part)}
    paths = sorted(syncing.absolute(part) for part in parts if os.path.isfile(part))
    return [path for path in paths if path.is_relative_to(Path.cwd()) and path.stat().st_size <= SMALL_FILE_BYTES]


def _sync_around(session: Session, script: Path, is_module: bool, named: list[SyncedPath]) -> tuple[str, Selection]:
    """Syncs the widest surroundings of the script that are small enough. Returns the script's name among the files."""
    too_much: TooMuchToSync | None = None
    for place in _surroundings(script, is_module):
        try:
            kinds = {entry.path: entry.kind for entry in Project(place).entries()}
            if str(script) not in kinds:  # its whole directory is left out
                continue
            sent = {path for path, kind in kinds.items() if kind.is_sent}
            wanted = [_with_roots_for(script, is_module, syncing.describe(place))]
            if str(script) not in sent:  # a .gitignore lists it
                wanted.append(dataclasses.replace(syncing.describe(script), bases=wanted[0].bases))
            # The named files come last, so that their directories aren't searched for modules before the script's.
            selection = syncing.add(session, [*wanted, *(path for path in named if path.path not in sent)], None)
        except TooMuchToSync as error:
            too_much = error
            continue
        if too_much and place == script:
            frontend.write("stderr", f"Only {script.name} is synced, and not its neighbours. {too_much}\n")
        return syncing.watcher_of(session).settings.paths[len(wanted) - 1].name_of(script), selection
    raise too_much or TpunbError(f"{script} is in a directory that is not synced. Take that out of .gitignore.")


def _surroundings(script: Path, is_module: bool) -> Iterator[Path]:
    here = Path.cwd()
    repository = next((parent for parent in script.parents if (parent / ".git").exists()), None)
    if is_module:
        first, *rest = script.relative_to(here).parts
        places = [repository, here, here / first / rest[0] if first == "src" and rest else here / first]
    else:
        places = [repository, here if script.is_relative_to(here) else None, script.parent, script]
    yield from dict.fromkeys(place for place in places if place and place != place.parent)


def _with_roots_for(script: Path, is_module: bool, path: SyncedPath) -> SyncedPath:
    """Has the hosts import from where Python would, and keep a copy of the script even if it is not below here."""
    parent, here = Path(path.path).parent, Path.cwd()
    firsts = [here, here / "src"] if is_module else [script.parent]
    roots = [str(first.relative_to(parent)) for first in firsts if first.is_relative_to(path.path) and first.is_dir()]
    bases = path.bases if script.is_relative_to(here) else (*path.bases, str(parent))
    return dataclasses.replace(path, import_roots=tuple(dict.fromkeys([*roots, *path.import_roots])), bases=bases)
