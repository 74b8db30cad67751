"""Shows the stages of connecting or restarting."""

from __future__ import annotations

import time
from typing import Any

from tpunb.client import frontend
from tpunb.records.output import Stage
from tpunb.views.status import ProgressView
from tpunb.views.view import View


class Progress:
    wait = 0.1

    def __init__(self, title: str) -> None:
        self.title = title
        self.started = time.monotonic()
        self._stages: dict[str, tuple[float, str]] = {}
        self._slot = frontend.Slot() if frontend.can_redraw() else None
        self._announced: set[str] = set()

    def stage(self, name: str, detail: str = "") -> None:
        self.add(None, Stage(name, detail))
        self.draw()

    def add(self, rank: int | None, record: Any) -> None:
        self._stages[record.name] = self._stages.get(record.name, (time.monotonic(),))[0], record.detail

    def draw(self, final: bool = False) -> None:
        starts = [start for start, _ in self._stages.values()] + [time.monotonic()]
        rows = [(name, detail, end - start) for (name, (start, detail)), end in zip(self._stages.items(), starts[1:])]
        if self._slot:
            self._slot.draw(ProgressView(self.title, rows).bundle())
            return
        for name, detail, seconds in rows:
            line = f"{name}: {detail}" if detail and seconds > 5 and name == rows[-1][0] else name
            if line not in self._announced:
                self._announced.add(line)
                frontend.write("stderr", f"{line} …\n")

    def clear(self) -> None:
        if self._slot:
            self._slot.draw(frontend.BLANK)

    def finish(self, view: View) -> None:
        if self._slot:
            self._slot.draw(view.bundle())
        else:
            frontend.write("stderr", view.text() + "\n")
