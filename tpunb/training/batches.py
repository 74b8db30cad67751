"""Turns each host's own batches into global arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tpunb.backends.training import StagedBatch
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Naming
from tpunb.runtime.context import require_runtime
from tpunb.training.exchanges import Peers, tally


def shard_batches(batches: Iterable[Any], sharding: Any = None, prefetch: int = 2) -> Iterator[Any]:
    """Turns each host's own batches into global arrays.

    A global batch has the rows of host 0, then those of host 1, and so on. All hosts stop when the first runs out.

    Args:
        batches: This host's batches, each an array or a pytree of arrays. They are read on another thread, which must
            not launch programs across hosts. A torch `DataLoader` is first split among the ranks.
        sharding: The sharding of a batch's arrays: one for all of them, or a pytree of shardings. JAX needs it.
        prefetch: How many batches to prepare ahead.

    Returns:
        An iterator over the global batches.

    Raises:
        TpunbError: The hosts' batches differ in shape, or don't fit the sharding.

    Example:
        for batch in tpunb.shard_batches(my_batches, NamedSharding(mesh, P("data"))):
            state = train_step(state, batch)
    """
    backend = require_runtime("shard_batches()").backend
    if not isinstance(prefetch, int) or prefetch < 1:
        raise TpunbError(f"prefetch is how many batches to prepare ahead: 1 or more, not {prefetch!r}.")
    return _Batches(backend.training.stage_batches(batches, sharding, prefetch, Peers("shard_batches()")))


class _Batches:
    """The iterator of `shard_batches`. It is not a generator, which an interrupt would end for good."""

    def __init__(self, take: Callable[[], StagedBatch | None]) -> None:
        self._take: Callable[[], StagedBatch | None] | None = take
        self._next: list[StagedBatch | None] = []
        self._count = 0
        self._error: Exception | None = None

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if self._take is None:
            raise StopIteration
        if self._error:
            raise self._error  # or the failed source would look as if it had ended
        if not self._next:
            try:
                self._next.append(self._take())
            except Exception as error:
                self._error = error
                raise
        staged = self._next[0]  # kept until it is given out, so that an interrupt doesn't lose it
        kinds = tally("shard_batches()", staged and staged.description)
        if staged is None or None in kinds:
            self._take, self._next = None, []
            if len(kinds) > 1:
                require_runtime("").note(
                    f"{Naming.rank.title()} {kinds[None]} ran out of data after {self._count:,} batches; all stop."
                )
            raise StopIteration
        if len(kinds) > 1:
            found = " and ".join(f"{kind} on {Naming.rank} {rank}" for kind, rank in list(kinds.items())[:2])
            raise TpunbError(
                f"Batch {self._count} differs between hosts: {found}. Give all hosts batches of one shape, "
                "for example by dropping a short last one."
            )
        batch = staged.finish()
        require_runtime("shard_batches()").adopt(batch)
        self._next.clear()
        self._count += 1
        return batch
