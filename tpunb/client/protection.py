"""Protecting variables, going back to their copies, and restarting with them."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.session.session import Session
from tpunb.client.values import check_name
from tpunb.model.errors import DivergenceError, RemoteError, TpunbError
from tpunb.ops.base import Op
from tpunb.ops.cells import ReplayCell
from tpunb.ops.protection import Protect, RestoreVariables, Undo, Unprotect
from tpunb.ops.renewal import DropSetAside
from tpunb.protection import wording
from tpunb.protection.catalog import Report
from tpunb.protection.pinning.wording import NO_SETUP_CELLS
from tpunb.protocol import notebook
from tpunb.protocol.requests import Request
from tpunb.protocol.setup_cells import SetupCell
from tpunb.views.copies import CopiesView
from tpunb.views.status import ConnectionView


def _checked(names: Sequence[str]) -> tuple[str, ...]:
    for name in names:
        if (
            isinstance(name, str)
            and (whole := name.replace("[", ".").partition(".")[0]) != name
            and whole.isidentifier()
        ):
            raise TpunbError(f"Only a whole variable can be protected, and {name} is a part of one. Give {whole}.")
        check_name(name)
    return tuple(dict.fromkeys(names))


def _tell(session: Session, op: Op[Report | None]) -> None:
    report = session.run(op)[0] or Report()
    if report.note:
        frontend.write("stdout", f"{report.note}\n")
    if report.warning:
        raise TpunbError(report.warning)


def protect(session: Session, names: Sequence[str], off: bool) -> CopiesView:
    if off:
        session.run(Unprotect(_checked(names)))
    elif names:
        _tell(session, Protect(_checked(names)))
    return CopiesView(session.info, session.remote.call(notebook.ReadCopies()))


def undo(session: Session, names: Sequence[str]) -> None:
    _tell(session, Undo(_checked(names)))


def restart(session: Session, replay: bool) -> None:
    progress = Progress(f"Restarting {session.info.title}")
    session.start(None, progress)
    progress.finish(ConnectionView(session.info, f"Restarted in {time.monotonic() - progress.started:.1f} s"))
    if not session.is_renewing:  # then this only finishes a restart that was broken off
        session.run(DropSetAside())
    session.is_renewing = False
    steps = session.remote.call(notebook.ReadReplay()) if replay else []
    if replay and not any(isinstance(step, SetupCell) for step in steps):
        frontend.write("stderr", f"{NO_SETUP_CELLS}\n")
    _replay(session, steps)


def restart_for_script(session: Session) -> None:
    """The replay's notes are left out: the user has been told of all that is lost."""
    progress, session.is_renewing = Progress("Starting new workers", is_quiet=True), True
    session.start(None, progress)
    session.is_renewing = False
    progress.clear()
    _replay(session, [step for step in session.remote.call(notebook.ReadReplay()) if not isinstance(step, str)])


def _replay(session: Session, steps: Sequence[SetupCell | Request | str]) -> None:
    try:
        for step in steps:
            if isinstance(step, SetupCell):
                session.run(ReplayCell(step.code, step.number), step.ranks, step.strictness)
            elif isinstance(step, str):
                frontend.write("stderr", f"{step}\n")
            else:
                _push_again(session, step)
    except (RemoteError, DivergenceError, KeyboardInterrupt):  # which must not cost the weights too
        _tell(session, RestoreVariables())
        raise
    _tell(session, RestoreVariables())


def _push_again(session: Session, push: Request) -> None:
    try:
        session.repeat(push)
    except RemoteError as error:  # as when it refers to a handle, which the restart has lost
        frontend.write("stderr", f"{wording.not_pushed_again(push.assigns, str(error).splitlines()[-1])}\n")
