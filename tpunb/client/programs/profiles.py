"""Takes a profile on the hosts, or opens a saved one, and makes its view."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tpunb.client import inspection
from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.runs import catalog
from tpunb.client.runs.run import Run
from tpunb.client.session.session import Session
from tpunb.files.places import refuse_url
from tpunb.model.errors import TpunbError
from tpunb.model.generations import parse_type
from tpunb.model.units import count_of, format_duration, list_some
from tpunb.ops.programs.profiles import CheckProfile, CollectProfile, DropProfile, ProfileCell, ProfileSteps
from tpunb.profiling.analysis.profile import Profile
from tpunb.profiling.opening import Opened, open_session
from tpunb.profiling.perfetto import write_timeline
from tpunb.profiling.reading.files import SESSION_FORMAT, read_file
from tpunb.protocol.requests import new_id
from tpunb.views.profiles.profile import ProfileView

Directory = str | os.PathLike[str]
_MOST_STEPS = 1000
_POLL_SECONDS = 0.1
_UNNAMED = re.compile(r"run(-[0-9]+)?")
_UNUSUAL = 1.25  # the factor by which the traced steps may differ from the dashboard's without a remark


def read_profile(path: Directory) -> ProfileView:
    """Opens a saved profile. It needs no connection, and no JAX.

    Args:
        path: An `.xplane.pb`, `.trace.json` or `.trace.json.gz` file, or a log directory that has such files from one
            or more hosts. Of several sessions in a directory, the newest is opened.

    Returns:
        The view.

    Raises:
        TpunbError: There is no trace at `path`, or it is truncated, or it is some other kind of file.

    Example:
        profile = tpunb.read_profile("logs/tensorboard")
        print(profile.devices[0].categories, profile.findings)
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TpunbError(f"read_profile takes the path of a trace or of a log directory, not {path!r}.")
    refuse_url(path, "read_profile")
    opened = open_session(Path(os.path.expanduser(path)))
    if not any(summary.steps for summary in opened.summaries):
        older = " There are older sessions too: give the directory of one to open it." if opened.has_older else ""
        raise TpunbError(
            f"The profile {opened.files[0].parent if opened.has_older else path} has no operation of any device. Trace "
            f"while programs run, and wait for their results with block_until_ready before the trace stops.{older}"
        )
    return ProfileView(Profile(opened.summaries), Path(path).name or str(path), notes=list(_remarks_on(opened)))


def _remarks_on(opened: Opened) -> Iterator[str]:
    first, slice_type = opened.files[0], opened.summaries[0].slice_type
    if opened.has_older:
        yield f"This is the newest session, that of {first}. Give the path of another to open that."
    if opened.copies:
        names = list_some(list(dict.fromkeys(file.name for file in opened.copies)))
        yield f"Copies of the same traces are left out: {names}."
    if not slice_type and len(opened.files) > 1 and first.parent.parent.name != "profile":
        yield "Each file here is taken for one host. If they are different profiles, open one file."
    with contextlib.suppress(TpunbError):  # only a trace that tpunb took names its slice
        present, expected = len({one.host for one in opened.summaries}), parse_type(slice_type).hosts
        if present < expected:
            yield f"A {slice_type} has {expected:,} hosts, and the traces of the others are not here."


def take_profile(session: Session, code: str | None, steps: int, save: Directory | None) -> ProfileView:
    if code is not None and not isinstance(code, str):
        raise TpunbError(f"profile takes code as text, not a {type(code).__name__}. For a run's steps, write steps=3.")
    if not isinstance(steps, int) or not 1 <= steps <= _MOST_STEPS:
        raise TpunbError(f"Can't profile {steps!r} steps. Give a whole number from 1 to {_MOST_STEPS:,}; 3 is plenty.")
    run = _live_run() if code is None else None
    subject = "the cell" if run is None else "the run" if _UNNAMED.fullmatch(run.name) else f"the run {run.name}"
    root = None if save is None else _writable(save)
    key, progress = new_id(), Progress(f"Profiling {subject}")
    try:
        if code is None:
            progress.stage("Waiting for the present step to end")
            session.run(ProfileSteps(key, root is not None, steps))
        else:
            cell = ProfileCell(*frontend.place_in_cell(code), key, root is not None)
            inspection.show_previews(session, session.run(cell))
        _wait(session, key, steps, progress)
        progress.stage("Collecting the summaries" if root is None else "Copying the traces")
        profile, saved = _collect(session, key, root, progress)
    except BaseException:
        _drop(session, key)
        raise
    finally:
        progress.clear()
    notes = []
    if code is None and 0 < len(profile.steps) < steps and not profile.compiling_steps:
        notes.append(f"The run ended after {count_of(len(profile.steps), 'step')} had been traced.")
    usual = run.dashboard(with_output=False).figures.step_seconds if run else None
    if usual and profile.has_steps and not 1 / _UNUSUAL < profile.usual_seconds / usual < _UNUSUAL:
        notes.append(
            f"These steps are not typical: the run's usual step takes {format_duration(usual)}. Profile more steps."
        )
    return ProfileView(profile, subject, session.info, notes, saved)


def _live_run() -> Run:
    try:
        run = catalog.find(None, running=True)
    except TpunbError:
        raise TpunbError(
            "No run is going, so there are no steps to profile. Start one with %%tpu_train --background or "
            "%tpu_run --background, or profile a cell with %%tpu_profile."
        ) from None
    if run.state == "paused":
        raise TpunbError(f"The run {run.name!r} is paused, so no step would come. Resume it with %tpu_resume.")
    return run


def _writable(save: Directory) -> Path:
    """Finds out before the profile is taken whether it could be saved."""
    if not isinstance(save, str | os.PathLike) or not os.fspath(save):
        raise TpunbError(f"A profile is saved in a directory, not in {save!r}. Give a path.")
    refuse_url(save, "--save")
    root = Path(os.path.expanduser(save))
    with _writing(root):
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    return root


@contextlib.contextmanager
def _writing(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TpunbError(f"Can't save the profile in {place}: {error.strerror}. Choose another directory.") from None


def _wait(session: Session, key: str, steps: int, progress: Progress) -> None:
    for rank in range(len(session.info.hosts)):
        while not (headway := session.run_aside(CheckProfile(key), rank, seconds=600)).is_ready:
            if headway.is_tracing:
                progress.stage("Tracing steps", f"{headway.steps} of {steps}, after one to fill the devices' queues")
            else:
                progress.stage("Summarising on the hosts")
            time.sleep(_POLL_SECONDS)


def _drop(session: Session, key: str) -> None:
    for rank in range(len(session.info.hosts)):
        with contextlib.suppress(TpunbError):  # a worker that can't answer stops its tracer after the steps
            session.run_aside(DropProfile(key), rank, seconds=2)


def _collect(session: Session, key: str, root: Path | None, progress: Progress) -> tuple[Profile, Path | None]:
    if root is None:
        return Profile([taken.summary for _, taken in session.stream(CollectProfile(key))]), None
    with _writing(root):
        directory = _new_session_directory(root)
    summaries, files = [], []
    for rank, (summary, data) in session.stream(CollectProfile(key)):
        summaries.append(summary)
        files.append(directory / f"host-{summary.host}{f'-rank-{rank}' if rank != summary.host else ''}.xplane.pb")
        with _writing(directory):
            files[-1].write_bytes(data)
    profile = Profile(summaries)
    progress.stage("Writing the timeline")
    offsets = [offset - min(profile.alignment.offsets) for offset in profile.alignment.offsets]
    hosts = ((host.name, read_file(file)[0], offset) for host, file, offset in zip(profile.hosts, files, offsets))
    with _writing(directory):
        write_timeline(directory / "timeline.json.gz", hosts)
    return profile, directory


def _new_session_directory(root: Path) -> Path:
    """A directory where xprof looks for a session, and in which there is none yet."""
    when = time.time()
    while (directory := root / "plugins" / "profile" / time.strftime(SESSION_FORMAT, time.localtime(when))).exists():
        when += 1
    directory.mkdir(parents=True)
    return directory
