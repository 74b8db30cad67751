"""Cuts a run's output into lines, and records the metrics in them."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from tpunb.process.log import logger
from tpunb.protocol import pipe
from tpunb.runtime.context import Runtime
from tpunb.runtime.recorder import Recorder
from tpunb.training.printed.curves import LONGEST_LINE, Curves, is_bar
from tpunb.training.printed.lines import Progress

_MOST_WRITERS = 256


@contextlib.contextmanager
def reading_output(runtime: Runtime, recorder: Recorder, output: pipe.PipeWriter) -> Iterator[None]:
    lines = _Lines(runtime, recorder)
    try:
        with output.overheard(lines.feed):
            yield
    finally:
        lines.close()


class _Lines:
    def __init__(self, runtime: Runtime, recorder: Recorder) -> None:
        self._runtime, self._recorder = runtime, recorder
        self._curves = Curves(recorder.tap_printed)
        # For each stream and thread, the start of a line, and how far the run was when it last grew.
        self._begun: dict[tuple[int, int], tuple[bytes, Progress | None]] = {}
        self._unread: deque[tuple[bytes, Progress | None]] = deque()
        self._reading = threading.Lock()

    def feed(self, stream: int, data: bytes) -> None:
        """Any thread may call this, and so may a signal's handler in the middle of it."""
        state = self._runtime.guard.state
        if state and not state.is_run:  # a cell between two steps
            return
        # Another thread, such as that of `jax.debug.print`, lags behind the loop by any number of steps.
        progress, writer = self._recorder.steps_made if state else None, (stream, threading.get_ident())
        begun, begun_at = self._begun.pop(writer, (b"", None))
        if data == b"\n":  # as from `print`, which is worth a short cut
            self._unread.append((begun, begun_at))
            return self._read()
        *ended, rest = data.replace(b"\r", b"\n").split(b"\n")
        if ended:
            self._unread.append((begun + ended[0], progress if ended[0].strip(b"\x08") else begun_at))
            self._unread.extend((line, progress) for line in ended[1:])
            begun = b""
            if b"\r" in data and is_bar(rest.decode(errors="replace")):
                self._unread.append((rest, progress))
                rest = b""
        if (begun or rest) and len(self._begun) < _MOST_WRITERS:
            self._begun[writer] = begun if len(begun) > LONGEST_LINE else begun + rest, progress
        if ended:
            self._read()

    def _read(self) -> None:
        while self._unread and self._reading.acquire(blocking=False):  # whoever has it will come to these lines too
            try:
                while self._unread:
                    line, progress = self._unread.popleft()
                    if line and pipe.GAP not in line:
                        self._curves.read(line, progress)
            except Exception:  # the user's `print` must not fail
                logger.exception("Failed while reading a run's output.")
            finally:
                self._reading.release()

    def close(self) -> None:
        self._unread.extend(self._begun.copy().values())
        self._read()
