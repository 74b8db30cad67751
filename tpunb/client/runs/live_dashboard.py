"""Redraws a run's dashboard while a cell waits for the run."""

from __future__ import annotations

import time
from collections.abc import Callable

from tpunb.client.display import frontend
from tpunb.views.controls import widget_bundle, widgets_wanted
from tpunb.views.runs.dashboard import Dashboard
from tpunb.views.runs.stop_button import StopButton

REDRAW_SECONDS = 0.5
_SLOWEST_REDRAW_SECONDS = 3.0


class LiveDashboard:
    """`make` gives the dashboard as it stands, and `stop` is called when the user clicks the button."""

    def __init__(self, make: Callable[[], Dashboard], stop: Callable[[], object]) -> None:
        self._make, self._stop = make, stop
        self._can_redraw = frontend.can_redraw()
        self._board_slot, self._button_slot = frontend.Slot(), frontend.Slot()
        self._button: StopButton | None = None
        self._due: float | None = None  # None until the first frame

    def draw(self, final: bool = False) -> None:
        """Draws a frame if one is due. Call it often, and last with `final`."""
        if not self._can_redraw:  # a terminal gets only the last frame
            if final:
                frontend.write("stderr", self._make().text() + "\n")
            return
        start = time.monotonic()
        if self._button and not final and self._button.take_click():
            self._stop()
        if not final and self._due is not None and start < self._due:
            return
        self._board_slot.draw(self._make().bundle())
        if final and self._button:
            self._button_slot.draw(frontend.BLANK)
            self._button.close()
            self._button = None
        elif not final and self._button is None and widgets_wanted():
            self._button = StopButton()
            self._button_slot.draw(widget_bundle(self._button.widget))
        took = time.monotonic() - start
        self._due = time.monotonic() + max(REDRAW_SECONDS, min(_SLOWEST_REDRAW_SECONDS, 5 * took))
