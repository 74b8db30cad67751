"""Keeps a page's view of runs up to date. Each point of a curve is sent once, and only if the page wants that curve."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tpunb.run_log.snapshot import Snapshot, Trace
from tpunb.views.live.page import Record
from tpunb.views.live.view import part_record
from tpunb.views.runs.charts import Charts
from tpunb.views.runs.gallery import Gallery
from tpunb.views.view import Markup

MOST_POINTS = 250_000  # of one curve in one message
_NO_TRACE = Trace(None, np.empty((3, 0)), 0)


class Source(Protocol):
    """A run, as far as views need it. Any thread may use it."""

    def snapshot(self) -> Snapshot: ...

    def stop(self) -> None:
        """Asks the run to stop, and doesn't wait."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Frame(NamedTuple):
    """All frames of one view have the same kinds of parts, in the same order."""

    heading: Markup
    parts: Sequence[object]
    is_moving: bool
    buttons: Sequence[str] = ()  # the actions that would work now


class Feed:
    """What answers the page about one display. `actions` has what each button does."""

    def __init__(
        self, next_frame: Callable[[], Frame], actions: Mapping[str, Callable[[], object]] | None = None
    ) -> None:
        self._next_frame, self._actions = next_frame, actions or {}
        self._lock = threading.Lock()
        self._traces: dict[str, Trace] = {}  # of the latest frame, as is the gallery
        self._gallery = Gallery({}, 0, "")
        self._told: list[Record] = []  # the parts of the previous news
        self._followed: dict[str, tuple[int, int]] = {}  # the revision and the count up to which news has gone
        self._has_news = False

    def answer(self, question: str, arguments: Record) -> Record:
        if question in self._actions:
            self._actions[question]()
            return {}
        with self._lock:
            if question == "points":
                return self._points(arguments["id"], max(0, int(arguments["from"])))
            if question == "media":
                return {"html": self._gallery.at(arguments["name"], int(arguments["position"]))}
            assert question == "open", question
            record, self._told = self._record(), []
            self._has_news |= record["isMoving"]
            return record

    def news(self) -> Record | None:
        with self._lock:
            if not self._has_news:
                return None
            record = self._record()
            told, self._told, self._has_news = self._told, record["parts"], record["isMoving"]
            parts = [self._with_fresh(part) if part["kind"] == "charts" else part for part in record["parts"]]
            return record | {"parts": [None if told and part == told[n] else part for n, part in enumerate(parts)]}

    def _record(self) -> Record:
        heading, parts, is_moving, buttons = self._next_frame()
        for part in parts:
            if isinstance(part, Charts):
                self._traces = part.traces()
            elif isinstance(part, Gallery):
                self._gallery = part
        return {"heading": heading, "buttons": buttons, "isMoving": is_moving, "parts": list(map(part_record, parts))}

    def _points(self, name: str, first: int) -> Record:
        _, points, revision = self._traces.get(name, _NO_TRACE)  # the page may not know yet that a curve has gone
        self._followed.setdefault(name, (revision, points.shape[1]))
        return {"from": first, "revision": revision, "points": points[:, first : first + MOST_POINTS]}

    def _with_fresh(self, charts: Record) -> Record:
        """After a change of revision there are no fresh points, as the page must ask for all of them anew."""
        fresh = {}
        for name, (told_revision, first) in self._followed.items():
            _, points, revision = self._traces.get(name, _NO_TRACE)
            if revision == told_revision and points.shape[1] > first:
                fresh[name] = {"from": first, "points": points[:, first : first + MOST_POINTS]}
            self._followed[name] = revision, points.shape[1]
        return charts | {"fresh": fresh}
