"""Finds runs: those stored here, and those that a connection has."""

from __future__ import annotations

import difflib
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tpunb.client.display import frontend
from tpunb.client.runs import store
from tpunb.client.runs.run import Run
from tpunb.client.session.session import Session
from tpunb.model.errors import TpunbError
from tpunb.views.runs.comparison import RunsView

# By id: those that this process is keeping up to date. A run that has ended must not keep its result on the devices.
live: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
# By id, the paths and headers of those in the background, where nobody would see them fail.
unattended: dict[str, tuple[Path, dict[str, Any]]] = {}


def announce_failures() -> None:
    for key, (path, header) in list(unattended.items()):
        if not (run := live.get(key) or Run(path, header))._session:
            del unattended[key]
            if path.exists() and run.state == "failed":
                frontend.write("stderr", f"The run {run.name} has failed. %tpu_watch {run.name} shows why.\n")
            elif path.exists() and run._load().dead_threads:
                frontend.write("stderr", f"A thread died in the run {run.name}. %tpu_watch {run.name} shows why.\n")


def follow(run: Run, session: Session) -> None:
    live[key := run._id] = run

    def before_close(released: bool) -> None:
        if still := live.get(key):
            still._abandon() if released else still._copy()

    session.before_close.append(before_close)


def adopt(session: Session) -> None:
    """Catches up on the runs of a connection that this kernel has come back to."""
    on_disk = {header["id"]: (path, header) for path, header in store.stored()}
    for header in session.remote.call("run_headers"):
        path, stored = on_disk.get(header["id"]) or store.create(header)
        run = Run(path, stored, session)
        follow(run, session)
        run._copy()
        run._keep_copying()


def runs() -> dict[str, Run]:
    """Every run in this directory's store, by name, oldest first. It needs no connection."""
    return {header["name"]: live.get(header["id"]) or Run(path, header) for path, header in store.stored()}


def find(name: str | None, running: bool = False) -> Run:
    """Without a name: the run that is going, or else the latest."""
    known = runs()
    if name is None:
        going = [run for run in known.values() if run._session and run.state == "running"]
        if choices := going or ([] if running else list(known.values())):
            return choices[-1]
        raise TpunbError("No run is going." if running else "There are no runs yet. Start one with %%tpu_train.")
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else "%tpu_runs lists them."
        raise TpunbError(f"There is no run {name!r} in {store.directory()}. {remedy}")
    return known[name]


def compare(names: Iterable[str]) -> RunsView:
    """The named runs, overlaid; with no names, a table of all."""
    chosen = {name: find(name) for name in names}
    return RunsView({name: (run._load(), run.state) for name, run in (chosen or runs()).items()}, bool(chosen))
