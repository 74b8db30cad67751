"""Finds runs: those that are stored here, and those that a connection has."""

from __future__ import annotations

import difflib
import re
import time
import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpunb.client.display import frontend
from tpunb.client.runs import store
from tpunb.client.runs.run import Run
from tpunb.model.errors import TpunbError
from tpunb.protocol.runs import ListRuns
from tpunb.run_log.entries import Header
from tpunb.views.runs.comparison import ComparisonView, Listed, RunsView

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


class _Runs(dict[str, Run]):
    """A name that was used twice still means the first run, so looking it up tells of the latest."""

    def __getitem__(self, name: str) -> Run:
        return self.look_up(name)

    def look_up(self, name: str, besides: Collection[str] = ()) -> Run:
        run, numbered = super().__getitem__(name), re.compile(re.escape(name) + r"-\d+")
        names = list(self)
        later = [other for other in names[names.index(name) :] if numbered.fullmatch(other)]
        if later and later[-1] not in besides:
            frontend.write("stderr", f"This is the run {name}. There is also a later one, {later[-1]}.\n")
        return run


def runs() -> dict[str, Run]:
    """Lists the runs that are stored in this directory, and any that is going. It needs no connection.

    Runs are stored under `.tpunb/runs`, or under the directory that the variable `TPUNB_RUNS` names. If a file was
    renamed or copied and two runs would have one name, the name of its file is used.

    Returns:
        The runs by name, the oldest first.

    Example:
        tpunb.runs()["baseline"].to_pandas()
    """
    return _Runs(_known())


def _known() -> dict[str, Run]:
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
    if store.summary(run.path, run._history.header).state != "unfinished" or time.monotonic() < _job_retries.get(
        run._id, 0
    ):
        return
    from tpunb.client.runs import jobs  # here, as listing other runs doesn't need a session

    if session := jobs.find_again(run.name, str(where.get("connection")), where.get("address")):
        jobs.collect_at_end(run, session, then_release=True)
        _followed[run._id] = run
        follow(session, run.path, run._history.header)._copy()
    else:
        _job_retries[run._id] = time.monotonic() + _JOB_RETRY_SECONDS


def _none_going(known: Iterable[Run]) -> TpunbError:
    """A run on a named connection outlives its kernel."""
    for run in known:
        if "connect" in run._history.header and store.summary(run.path, run._history.header).state == "unfinished":
            return TpunbError(f"No run is going in this notebook. {run._out_of_reach()}")
    return TpunbError("No run is going.")


def find(name: str | None, running: bool = False) -> Run:
    """The run of this name. Without a name it is the run that is going, or else, unless `running`, the latest."""
    known = _Runs(_known())
    if name is not None:
        return _named(known, name)
    going = [run for run in known.values() if run._session and run._load().end is None]
    if going or (known and not running):
        return (going or list(known.values()))[-1]
    if running:
        raise _none_going(reversed(known.values()))
    raise TpunbError("There are no runs yet. Start one with %%tpu_train or %tpu_run.")


def _named(known: _Runs, name: str, besides: Collection[str] = ()) -> Run:
    if name in known:
        return known.look_up(name, besides)
    by_file = {store.name_of(run.path): run for run in known.values()}
    if name in by_file:
        return by_file[name]
    close = difflib.get_close_matches(name, [*known, *by_file], n=1)
    remedy = f"Did you mean {close[0]!r}?" if close else "%tpu_runs lists them."
    raise TpunbError(f"There is no run {name!r} in {store.directory()}. {remedy}")


def compare(names: Collection[str]) -> RunsView:
    """The named runs, overlaid. With no names, a table of all runs, the latest first."""
    known = _Runs(_known())
    if names:
        return ComparisonView({name: _named(known, name, besides=names)._source() for name in names})
    listed = [Listed(name, run._history.header, run._summariser()) for name, run in reversed(known.items())]
    return RunsView(listed)
