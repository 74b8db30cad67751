"""Shows a run in the cell that waits for it."""

from __future__ import annotations

from typing import Any

from tpunb.client.display import frontend
from tpunb.client.display.live import LiveOutput
from tpunb.client.runs.live_dashboard import LiveDashboard
from tpunb.client.session.follow import Ending, follow
from tpunb.client.session.remote import Remote
from tpunb.protocol.notebook import ReadJournal
from tpunb.protocol.outcomes import WHILE_PAUSED


class _RunOutput:
    """The dashboard, with what the hosts print under it."""

    def __init__(self, board: LiveDashboard, output: LiveOutput | None) -> None:
        self._board, self._output = board, output

    @property
    def wait(self) -> float:
        return self._output.wait if self._output else 0.1

    def add(self, rank: int | None, record: Any) -> None:
        if self._output:
            self._output.add(rank, record)

    def draw(self, final: bool = False) -> None:
        self._board.draw(final)
        if self._output:
            self._output.draw(final)


def show_until_end(
    remote: Remote, run_id: str, board: LiveDashboard, output: LiveOutput | None, cursor: int = 0
) -> Ending:
    """Also returns if the run pauses."""
    ending = follow(remote, run_id, ReadJournal(run_id, cursor), _RunOutput(board, output))
    if ending.paused:
        frontend.write("stdout", f"{WHILE_PAUSED}\n")  # the dashboard says where
        board.keep_drawing()  # its Resume button needs no cell
    return ending
