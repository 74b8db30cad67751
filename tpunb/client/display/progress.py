"""Shows the stages of connecting or restarting."""

from __future__ import annotations

import time
from typing import Any

from tpunb.client.display import frontend
from tpunb.output.records import Stage
from tpunb.views.status import ProgressView
from tpunb.views.view import View


class Progress:
    """Shows a list of stages with their times. Where a display can't be redrawn, it prints each new stage instead."""

    wait = 0.1

    def __init__(self, title: str, in_turn: bool = True, is_quiet: bool = False) -> None:
        """With `in_turn`, a stage ends when the next begins. Otherwise each runs until its detail is "done".

        If it `is_quiet`, it prints only the stages that take long.
        """
        self._is_quiet = is_quiet
        self.title, self._in_turn = title, in_turn
        self._ends: dict[str, float] = {}
        self.started = time.monotonic()
        self._stages: dict[str, tuple[float, str]] = {}
        self._slot = frontend.Slot() if frontend.can_redraw() else None
        self._announced: set[str] = set()

    def stage(self, name: str, detail: str = "") -> None:
        self.add(None, Stage(name, detail))
        self.draw()

    def add(self, rank: int | None, record: Any) -> None:
        now = time.monotonic()
        if self._in_turn and record.name not in self._stages:
            self._ends = dict.fromkeys(self._stages, now) | self._ends
        elif not self._in_turn and record.detail == "done":
            self._ends[record.name] = now
        start = self._stages[record.name][0] if record.name in self._stages else now
        self._stages[record.name] = start, record.detail

    def draw(self, final: bool = False) -> None:
        rows = [
            (name, detail, self._ends.get(name, time.monotonic()) - start, name in self._ends)
            for name, (start, detail) in self._stages.items()
        ]
        if self._slot:
            self._slot.draw(ProgressView(self.title, rows).bundle())
            return
        for name, detail, seconds, is_done in rows:
            line = f"{name}: {detail}" if detail and seconds > 5 and not is_done else name
            if line not in self._announced and (seconds > 5 or not self._is_quiet):
                self._announced.add(line)
                frontend.write("stderr", f"{line} …\n")

    def clear(self) -> None:
        if self._slot:
            self._slot.draw(frontend.BLANK)

    def finish(self, view: View) -> None:
        """Shows `view` in place of the list of stages."""
        if self._slot:
            self._slot.draw(view.bundle())
        else:
            frontend.write("stderr", view.text() + "\n")
