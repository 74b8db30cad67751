"""Finds runs: those that are stored here, and those that a connection has."""

from __future__ import annotations

import difflib
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpunb.client.display import frontend
from tpunb.client.runs import store
from tpunb.client.runs.run import Run
from tpunb.model.errors import TpunbError
from tpunb.protocol.runs import ListRuns
from tpunb.run_log.entries import Header
from tpunb.views.runs.comparison import RunsView

if TYPE_CHECKING:  # listing stored runs doesn't need it
    from tpunb.client.session.session import Session

# By id, the runs that this process has followed. It is weak, as a run that has ended holds its result on the devices.
_followed: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
# By id, the files of background runs, whose failure nobody would see.
_unattended: dict[str, tuple[Path, Header]] = {}
# By id, when to look again for a job that could not be reached.
_job_retries: dict[str, float] = {}
_JOB_RETRY_SECONDS = 60.0


def follow(session: Session, path: Path, header: Header) -> Run:
    """The run with this header, kept up to date from `session`."""
    run_id = header["id"]
    run = _followed[run_id] = _followed.get(run_id) or Run(path, header)
    run._follow(session)

    def before_close(is_released: bool) -> None:
        if still := _followed.get(run_id):
            still._leave(is_released)

    session.before_close.append(before_close)
    return run


def adopt(session: Session) -> None:
    """Catches up on the runs of a connection that this kernel has come back to."""
    # Of a file and its copies, the one under the run's own name is taken.
    stored = sorted(store.stored(), key=lambda found: store.name_of(found[0]) == found[1]["name"])
    by_id = {header["id"]: (path, header) for path, header in stored}
    for header in session.remote.call(ListRuns()):
        path, stored_header = by_id.get(header["id"]) or store.create(header)
        follow(session, path, stored_header)._copy()


def leave_unattended(run: Run) -> None:
    _unattended[run._id] = run.path, run._history.header


def announce_failures() -> None:
    """Tells of trouble with background runs. It is called before each cell."""
    for run_id, (path, header) in list(_unattended.items()):
        run = _followed.get(run_id) or Run(path, header)
        run._warn_of_disk()
        if run._session:
            run._tell_of_pause()
            continue
        del _unattended[run_id]
        if run.path.exists() and run.state == "failed":
            frontend.write("stderr", f"The run {run.name} has failed. %tpu_watch {run.name} shows why.\n")
        elif run.path.exists() and run._load().dead_threads:
            frontend.write("stderr", f"A thread died in the run {run.name}. %tpu_watch {run.name} shows why.\n")


def runs() -> dict[str, Run]:
    """Lists the runs that are stored in this directory, and any that is going. It needs no connection.

    Runs are stored under `.tpunb/runs`, or under the directory that the variable `TPUNB_RUNS` names. If a file was
    renamed or copied and two runs would have one name, the name of its file is used.

    Returns:
        The runs by name, the oldest first.

    Example:
        tpunb.runs()["baseline"].to_pandas()
    """
    stored = store.stored()
    uses = Counter(header["name"] for _, header in stored) + Counter(store.name_of(path) for path, _ in stored)
    found: dict[str, Run] = {}
    for path, header in stored:
        name = header["name"] if uses[header["name"]] == 1 else store.name_of(path)
        followed = _followed.get(header["id"])
        found[name] = followed if followed and followed.path == path else Run(path, header | {"name": name})
        if isinstance(header.get("job"), dict) and not followed:
            _come_back_to_job(found[name], header["job"])
    for run in list(_followed.values()):  # its file may be elsewhere, as after a change of directory
        if run._session and run not in found.values():
            found[f"{run.name} (live)" if run.name in found else run.name] = run
    return found


def _come_back_to_job(run: Run, where: dict[str, Any]) -> None:
    """Follows a job that has outlived its notebook. One that can't be reached is tried now and then."""
    if run.state != "unfinished" or time.monotonic() < _job_retries.get(run._id, 0):
        return
    from tpunb.client.runs import jobs  # here, as listing other runs doesn't need a session

    if session := jobs.find_again(run.name, str(where.get("connection")), where.get("address")):
        jobs.collect_at_end(run, session, then_release=True)
        _followed[run._id] = run
        follow(session, run.path, run._history.header)._copy()
    else:
        _job_retries[run._id] = time.monotonic() + _JOB_RETRY_SECONDS


def find(name: str | None, running: bool = False) -> Run:
    """The run of this name. Without a name it is the run that is going, or else, unless `running`, the latest."""
    known = runs()
    if name is None:
        going = [run for run in known.values() if run._session and run._load().end is None]
        if going or (known and not running):
            return (going or list(known.values()))[-1]
        raise TpunbError(
            "No run is going." if running else "There are no runs yet. Start one with %%tpu_train or %tpu_run."
        )
    known = {store.name_of(run.path): run for run in known.values()} | known
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else "%tpu_runs lists them."
        raise TpunbError(f"There is no run {name!r} in {store.directory()}. {remedy}")
    return known[name]


def compare(names: Iterable[str]) -> RunsView:
    """The named runs, overlaid. With no names, a table of all runs."""
    chosen = {name: find(name) for name in names}
    return RunsView({name: (run._load(), run.state) for name, run in (chosen or runs()).items()}, bool(chosen))
