"""What a live view holds in place of its run."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

from tpunb.run_log.snapshot import Snapshot


class _Run(Protocol):
    def _snapshot(self) -> Snapshot: ...

    def stop(self, wait: bool = True) -> object: ...


class RunSource:
    """It doesn't keep the run alive, as a run that has ended holds its result on the devices.

    `reopen` gives the run as its file has it.
    """

    def __init__(self, run: _Run, reopen: Callable[[], _Run]) -> None:
        self._followed, self._reopen = weakref.ref(run), reopen
        self._stored: _Run | None = None
        self._last: Snapshot | None = None

    def _run(self) -> _Run:
        if run := self._followed():
            return run
        self._stored = self._stored or self._reopen()
        return self._stored

    def snapshot(self) -> Snapshot:
        last = self._last
        if last is None or last.end is None:  # nothing changes after the end
            last = self._last = self._run()._snapshot()
        return last

    def stop(self) -> None:
        self._run().stop(wait=False)
