"""Ends the pause of a cell that has come to a `breakpoint()`. A run has methods of its own for that."""

from __future__ import annotations

from tpunb.client import inspection
from tpunb.client.display import frontend
from tpunb.client.session.session import Session
from tpunb.model.errors import TpunbError
from tpunb.protocol.notebook import Interrupt
from tpunb.protocol.pausing import FindPaused, PausedWork, Resume


def find(session: Session) -> PausedWork | None:
    paused = session.remote.call(FindPaused())
    return None if paused is None or paused.is_run else paused


def resume(session: Session, cell: PausedWork) -> None:
    session.settle()
    session.remote.call(Resume(cell.id))
    inspection.show_previews(session, session.follow_again(cell.id, cell.ranks, cell.cursor))


def stop(session: Session, cell: PausedWork) -> None:
    session.remote.call(Interrupt(cell.id, force=False))
    try:
        session.follow_again(cell.id, cell.ranks, cell.cursor)
    except TpunbError as error:
        if type(error) is not TpunbError:  # which says only that the cell was stopped, as was asked
            raise
    frontend.write("stdout", "The paused cell has been stopped.\n")
