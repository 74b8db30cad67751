"""Stages batches ahead of time, on a thread."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tpunb.backends.training import StagedBatch

Staged = StagedBatch | Exception | None  # None marks the end of the batches


def _fill(source: Iterator[Any], stage: Callable, ready: queue.Queue[Staged], dropped: threading.Event) -> None:
    """Stages each batch into `ready`, until the source ends or raises, or the prefetcher is dropped."""
    try:
        for batch in source:
            ready.put(stage(batch))
            if dropped.is_set():
                return
        ready.put(None)
    except Exception as error:
        ready.put(error)


def _release(ready: queue.Queue[Staged], dropped: threading.Event) -> None:
    """Tells the thread to stop, and unblocks it."""
    dropped.set()
    while not ready.empty():  # makes room for the thread's last batch
        ready.get_nowait()


class Prefetcher:
    """Keeps up to `count` batches staged. Each call returns the next batch, or None after the last.

    The thread that stages them ends when the prefetcher is garbage-collected.
    """

    def __init__(self, source: Iterator[Any], stage: Callable[[Any], StagedBatch], count: int) -> None:
        self._ready: queue.Queue[Staged] = queue.Queue(count)
        dropped = threading.Event()
        weakref.finalize(self, _release, self._ready, dropped)
        threading.Thread(
            target=_fill, args=(source, stage, self._ready, dropped), name="shard_batches", daemon=True
        ).start()

    def __call__(self) -> StagedBatch | None:
        staged = self._ready.get()
        if isinstance(staged, Exception):
            raise staged
        return staged
