"""Turns each host's own batches into global arrays."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tpunb.backends.protocol import StagedBatch
from tpunb.host.context import require_runtime
from tpunb.host.training.collectives import tally
from tpunb.records.errors import TpunbError

Staged = StagedBatch | Exception | None  # None is the end


def shard_batches(batches: Iterable[Any], sharding: Any, prefetch: int = 2) -> Iterator[Any]:
    """Global batches whose rows are those of host 0, then host 1, and so on.

    `sharding` is one for all arrays of a batch, or a pytree of them. All hosts stop when the first runs out.
    `batches` is read on another thread, so it must not launch programs across hosts.
    """
    backend = require_runtime("shard_batches()").backend
    if not isinstance(prefetch, int) or prefetch < 1:
        raise TpunbError(f"prefetch is how many batches to prepare ahead: 1 or more, not {prefetch!r}.")
    return _Batches(iter(batches), backend.batch_stager(sharding), prefetch)


def _prefetch(source: Iterator[Any], stage: Callable, ready: queue.Queue[Staged], dropped: threading.Event) -> None:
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


class _Batches:
    """Not a generator, which an interrupt would end for good."""

    def __init__(self, source: Iterator[Any], stage: Callable, prefetch: int) -> None:
        self._ready: queue.Queue[Staged] = queue.Queue(prefetch)
        self._next: list[Staged] = []
        self._count = 0
        self._ended = False
        dropped = threading.Event()
        self._release = weakref.finalize(self, _release, self._ready, dropped)
        args = source, stage, self._ready, dropped
        threading.Thread(target=_prefetch, args=args, name="shard_batches", daemon=True).start()

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        if not self._next:
            self._next.append(self._ready.get())
        if isinstance(staged := self._next[0], Exception):
            raise staged
        kinds = tally("shard_batches()", staged and staged.description)
        if staged is None or None in kinds:
            self._ended, self._next = True, []
            self._release()
            if len(kinds) > 1:
                require_runtime("").note(
                    f"Host {kinds[None]} ran out of data after {self._count:,} batches, so all hosts stopped there."
                )
            raise StopIteration
        if len(kinds) > 1:
            found = " and ".join(f"{kind} on host {rank}" for kind, rank in list(kinds.items())[:2])
            raise TpunbError(
                f"Batch {self._count} differs between hosts: {found}. Give all hosts batches of one shape, "
                "for example by dropping a short last one."
            )
        batch = staged.finish()
        self._next.clear()
        self._count += 1
        return batch
