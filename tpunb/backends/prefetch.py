"""Stages batches ahead of time, on a thread."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tpunb.backends.protocol import StagedBatch

Staged = StagedBatch | Exception | None  # None is the end


def _fill(source: Iterator[Any], stage: Callable, ready: queue.Queue[Staged], dropped: threading.Event) -> None:
    try:
        for batch in source:
            ready.put(stage(batch))
            if dropped.is_set():
                return
        ready.put(None)
    except Exception as error:
        ready.put(error)


def _release(ready: queue.Queue[Staged], dropped: threading.Event) -> None:
    dropped.set()
    while not ready.empty():  # makes room for the thread's last batch
        ready.get_nowait()


class Prefetcher:
    """Its thread ends when it is dropped."""

    def __init__(self, source: Iterator[Any], stage: Callable[[Any], StagedBatch], count: int) -> None:
        self._ready: queue.Queue[Staged] = queue.Queue(count)
        weakref.finalize(self, _release, self._ready, dropped := threading.Event())
        threading.Thread(
            target=_fill, args=(source, stage, self._ready, dropped), name="shard_batches", daemon=True
        ).start()

    def __call__(self) -> StagedBatch | None:
        if isinstance(staged := self._ready.get(), Exception):
            raise staged
        return staged
