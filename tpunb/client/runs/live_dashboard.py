"""Shows a run's dashboard in a cell's output, and keeps it up to date."""

from __future__ import annotations

import time
import uuid
from typing import Any

from tpunb.client.display import frontend
from tpunb.client.runs.follower import Follower
from tpunb.process.background import start_thread
from tpunb.run_log.snapshot import Snapshot
from tpunb.views.live import page
from tpunb.views.runs.dashboard import Dashboard

REDRAW_SECONDS = 0.5
_SLOWEST_REDRAW_SECONDS = 3.0
_COVERED_REDRAW_SECONDS = 20.0  # under a live view, the static one matters only to the saved notebook
_BACKGROUND_SHARE = 0.05  # of the kernel's time, while other cells may want it


class LiveDashboard:
    """Redraws the static form. If there is a page, that lays the live form over it."""

    def __init__(self, source: Follower, with_output: bool) -> None:
        self._source, self._with_output = source, with_output
        # Taken now, as a later cell's %%capture would otherwise get the frames that a thread draws.
        self._publisher: Any = frontend.shell().display_pub if frontend.can_redraw() else None
        self._page = page.current() if self._publisher and page.is_watching() else None
        self._display_id, self._key = uuid.uuid4().hex, ""
        self._shown: frontend.Bundle | None = None
        self._may_be_help = self._is_going = True
        self._title = ""  # of the frame that is shown; it has the state
        self._drawn_at = self._took = self._due = 0.0

    @property
    def has_page(self) -> bool:
        return self._page is not None

    def draw(self, final: bool = False) -> None:
        """Draws a frame if one is due. The cell that waits calls it often, and last with `final`."""
        if final:
            self._source.catch_up()
        if self._is_only_help():
            if final:
                frontend.write("stderr", "".join(f"{note}\n" for note in self._source.snapshot().notes))
            return
        if not self._publisher:  # a terminal gets only the last frame
            if final:
                frontend.write("stderr", self._board(self._source.snapshot()).text() + "\n")
            return
        if self._page:
            self._page.tap.poll()
        if final or time.monotonic() >= self._due:
            self._refresh(self._source.snapshot(), 0 if final else min(_SLOWEST_REDRAW_SECONDS, 5 * self._took), final)

    def _is_only_help(self) -> bool:
        """A script that was asked for its help gets no dashboard, unless it goes on to train."""
        if self._may_be_help:
            run = self._source.snapshot()
            self._may_be_help = bool(run.header.get("help")) and not run.metrics and run.figures.done is None
        return self._may_be_help

    def leave_running(self) -> None:
        self.draw(final=True)
        self.keep_drawing()

    def keep_drawing(self) -> None:
        """If there is a page, a thread draws frames until the run ends."""
        if self._page and self._shown and self._is_going:
            start_thread("dashboard", self._refresh_until_end)

    def _refresh_until_end(self) -> None:
        while True:
            time.sleep(2 * REDRAW_SECONDS)
            run = self._source.snapshot()
            self._refresh(run, self._took / _BACKGROUND_SHARE, final=not run.is_going)
            if not run.is_going:
                return

    def _board(self, run: Snapshot) -> Dashboard:
        return Dashboard(run, self._source, self._with_output)

    def _refresh(self, run: Snapshot, least_gap: float, final: bool) -> None:
        board, start = self._board(run), time.monotonic()
        is_covered = self._page is not None and self._page.is_open(self._key)
        gap = max(least_gap, _COVERED_REDRAW_SECONDS if is_covered else 0)
        if final or board.title() != self._title or start >= self._drawn_at + gap:
            self._publish(board)
            self._title, self._is_going, self._drawn_at = board.title(), run.is_going, time.monotonic()
            self._took = self._drawn_at - start
        self._due = time.monotonic() + REDRAW_SECONDS

    def _publish(self, board: Dashboard) -> None:
        frame = board.bundle()
        if self._page:
            self._key = self._key or self._page.offer(board.content())
            self._source.is_on_page = True
            frame["text/html"] = page.with_key(frame["text/html"], self._key)
        if frame != self._shown:
            is_update = self._shown is not None
            self._publisher.publish(frame, {}, transient={"display_id": self._display_id}, update=is_update)
            self._shown = frame
