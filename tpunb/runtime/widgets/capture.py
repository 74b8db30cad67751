"""Fills `Output` widgets. Beside a kernel the page does that, from messages that a host doesn't send."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from tpunb.model.errors import DivergenceError
from tpunb.output.records import Clear, Display
from tpunb.process.background import start_thread
from tpunb.process.frames import never_interrupt
from tpunb.process.patches import Patches
from tpunb.protocol.widgets import State

never_interrupt(__file__)
_GATHER_SECONDS = 0.1
# Each change sends all of a widget's outputs, so only the last ones are kept.
_OUTPUTS_KEPT = 200
_TEXT_KEPT = 100_000
_LEFT_OUT = "… earlier text is left out …\n"


class Capture:
    """Writes to one Output widget. Text is gathered for a moment, or until the `with` block ends."""

    def __init__(self, widget: Any) -> None:
        self._widget = widget
        self._lock = threading.RLock()
        self._pending: list[State] = []
        self._clears_next = self._is_cleared = self._is_due = False

    def add(self, output: State) -> None:
        with self._lock:
            if self._clears_next:
                self.clear(wait=False)
            self._pending.append(output)
            self._flush_soon()

    def show(self, record: Display | Clear) -> None:
        if isinstance(record, Clear):
            self.clear(record.wait)
        else:
            self.add({"output_type": "display_data", "data": record.data, "metadata": record.metadata})

    def clear(self, wait: bool) -> None:
        with self._lock:
            self._clears_next = wait
            if not wait:
                self._pending, self._is_cleared = [], True
                self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            start_thread("widget", self._flush_later)

    def _flush_later(self) -> None:
        time.sleep(_GATHER_SECONDS)
        with self._lock:
            self._is_due = False
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._pending or self._is_cleared:
                outputs = [*(() if self._is_cleared else self._widget.outputs), *self._pending]
                self._pending, self._is_cleared = [], False
                self._widget.outputs = tuple(_join_text(outputs)[-_OUTPUTS_KEPT:])


def _join_text(outputs: list[State]) -> list[State]:
    joined: list[State] = []
    for output in outputs:
        if joined and output.get("output_type") == "stream" and joined[-1].get("name") == output["name"]:
            text = joined.pop()["text"] + output["text"]
            output = output | {"text": text if len(text) <= _TEXT_KEPT else _LEFT_OUT + text[-_TEXT_KEPT // 2 :]}
        joined.append(output)
    return joined


class _Entered(threading.local):
    def __init__(self) -> None:
        self.captures: list[Capture | None] = []  # None stands for a widget that no page shows


class Captures:
    """Knows which `with output:` blocks each thread is in."""

    def __init__(self, streams: dict[str, Any], reaches_page: Callable[[Any], bool]) -> None:
        self._streams, self._reaches_page = streams, reaches_page
        self._entered = _Entered()

    @property
    def current(self) -> Capture | None:
        return self._entered.captures[-1] if self._entered.captures else None

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """A cell that runs between two steps is not inside the blocks of the run."""
        outer, self._entered.captures = self._entered.captures, []
        try:
            yield
        finally:
            self._entered.captures = outer

    def install(self, output_class: type, patches: Patches) -> None:
        patches.wrap(output_class, "__enter__", self._enter)
        patches.wrap(output_class, "__exit__", self._exit)
        for name, stream in self._streams.items():  # and not `sys.stdout`, as log handlers hold the stream itself
            patches.wrap(stream, "write", functools.partial(self._write, name))

    def _write(self, name: str, write: Callable[[str], int], text: str) -> int:
        if (capture := self.current) is None or not isinstance(text, str):
            return write(text)
        if text:
            capture.add({"output_type": "stream", "name": name, "text": text})
        return len(text)

    def _enter(self, enter: Callable[[Any], None], widget: Any) -> None:
        if self._reaches_page(widget):
            self._entered.captures.append(vars(widget).setdefault("_tpunb_capture", Capture(widget)))
        else:
            self._entered.captures.append(None)
            enter(widget)

    def _exit(
        self, leave: Callable[..., Any], widget: Any, kind: Any, error: BaseException | None, at: TracebackType | None
    ) -> Any:
        if (capture := self._entered.captures.pop() if self._entered.captures else None) is None:
            return leave(widget, kind, error, at)
        if isinstance(error, Exception):
            lines = "".join(traceback.format_exception(error)).splitlines()
            capture.add({"output_type": "error", "ename": kind.__name__, "evalue": str(error), "traceback": lines})
        capture.flush()
        # An Output widget swallows errors. But whatever stops all hosts together must end the request on this one.
        return isinstance(error, Exception) and not isinstance(error, DivergenceError)
