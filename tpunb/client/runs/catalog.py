"""Finds runs: those that are stored here, and those that a connection has."""

from __future__ import annotations

import difflib
import functools
import re
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpunb.client.display import frontend
from tpunb.client.runs import store
from tpunb.client.runs.follower import Follower
from tpunb.client.runs.notices import Notices
from tpunb.client.runs.run import Run
from tpunb.model.errors import TpunbError
from tpunb.protocol.runs import ListRuns
from tpunb.run_log.entries import Header
from tpunb.run_log.summary import Summary
from tpunb.views.runs.comparison import ComparisonView, Listed, RunsView

if TYPE_CHECKING:  # listing stored runs doesn't need it
    from tpunb.client.session.session import Session

# By id, the runs that this process has followed. It is weak, as a run that has ended holds its result on the devices.
_followed: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
# By id, what tells of trouble with a run that no cell waits for. It outlives the run's handle.
_notices: dict[str, tuple[Follower, Notices]] = {}
# By id, when to look again for a job that could not be reached.
_job_retries: dict[str, float] = {}
_JOB_RETRY_SECONDS = 60.0


def follow(session: Session, path: Path, header: Header) -> Run:
    """The run with this header, kept up to date from `session`."""
    run_id = header["id"]
    run = _followed[run_id] = _followed.get(run_id) or Run(path, header)
    run._follower.follow(session, run)
    _forget_ended()
    _notices[run_id] = run._follower, run._notices

    def before_close(is_released: bool) -> None:
        if still := _followed.get(run_id):
            still._follower.leave(is_released)

    session.before_close.append(before_close)
    return run


def _forget_ended() -> None:
    """A program may start many runs with no cell between them. Their histories need not wait in memory for one."""
    for run_id, (follower, _) in list(_notices.items()):
        if not (follower.session or follower.file.disk_error):
            del _notices[run_id]
            if follower.is_unattended:
                unread = Follower(follower.file.path, follower.file.header)
                unread.is_unattended, _notices[run_id] = True, (unread, Notices(unread))


def adopt(session: Session) -> None:
    """Catches up on the runs of a connection that this kernel has come back to."""
    # Of a file and its copies, the one under the run's own name is taken.
    stored = sorted(store.stored(), key=lambda found: store.name_of(found[0]) == found[1]["name"])
    by_id = {header["id"]: (path, header) for path, header in stored}
    for header in session.remote.call(ListRuns()):
        path, stored_header = by_id.get(header["id"]) or store.create(header)
        follower = follow(session, path, stored_header)._follower
        follower.catch_up()
        follower.is_unattended = follower.session is not None


def going() -> Run | None:
    """The run that this kernel follows, as far as it has heard."""
    return next((run for run in reversed(list(_followed.values())) if run._follower.session), None)


def announce_failures() -> None:
    """Tells of trouble with background runs. It is called before each cell, and never waits for the cluster."""
    for run_id, (follower, notices) in list(_notices.items()):
        is_over = follower.session is None
        if follower.is_unattended:
            notices.of_trouble()
        if is_over:
            del _notices[run_id]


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
        if run._follower.session and run not in found.values():
            found[f"{run.name} (live)" if run.name in found else run.name] = run
    return found


def _come_back_to_job(run: Run, where: dict[str, Any]) -> None:
    """Follows a job that has outlived its notebook. One that can't be reached is tried now and then."""
    follower = run._follower
    if not _is_unfinished(run) or time.monotonic() < _job_retries.get(follower.id, 0):
        return
    from tpunb.client.runs import jobs  # here, as listing other runs doesn't need a session

    if session := jobs.find_again(run.name, str(where.get("connection")), where.get("address")):
        jobs.collect_at_end(run, session, then_release=True)
        _followed[follower.id] = run
        follow(session, run.path, follower.file.header)._follower.catch_up()
    else:
        _job_retries[follower.id] = time.monotonic() + _JOB_RETRY_SECONDS


def _is_unfinished(run: Run) -> bool:
    return store.summary(run.path, run._follower.file.header).state == "unfinished"


def _none_going(known: Iterable[Run]) -> TpunbError:
    """A run on a named connection outlives its kernel."""
    for run in known:
        if "connect" in run._follower.file.header and _is_unfinished(run):
            return TpunbError(f"No run is going in this notebook. {run._follower.out_of_reach()}")
    return TpunbError("No run is going.")


def find(name: str | None, running: bool = False) -> Run:
    """The run of this name. Without a name it is the run that is going, or else, unless `running`, the latest."""
    known = _Runs(_known())
    if name is not None:
        return _named(known, name)
    live = [run for run in known.values() if run._follower.session and run._load().end is None]
    if live or (known and not running):
        return (live or list(known.values()))[-1]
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
        return ComparisonView({name: _named(known, name, besides=names)._current() for name in names})
    listed = [Listed(name, run._follower.file.header, _summariser(run)) for name, run in reversed(known.items())]
    return RunsView(listed)


def _summariser(run: Run) -> Callable[[], Summary]:
    """What gives the run's row in a list. A stored run's file is only skimmed, and not before that is called."""
    file = run._follower.file
    if run._follower.session or file.disk_error:
        return run._current().snapshot().summary
    return functools.partial(store.summary, file.path, file.header)
