"""Ray Data datasets, split across the hosts."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Iterator
from typing import Any

from tpunb.cluster.synced_code import CONTEXT_KEY
from tpunb.model.errors import TpunbError, needs_extra
from tpunb.protocol.runs import DatasetSource, SourceKind
from tpunb.runtime.context import Runtime, require_runtime
from tpunb.training.collectives import broadcast
from tpunb.training.exchanges import tally
from tpunb.transport.serialization import unpack


def dataset(name: str) -> DatasetPart:
    """Gives this host's part of one of the run's datasets.

    Args:
        name: The name under which the run was given the dataset.

    Returns:
        An object like Ray's `DataIterator`. Each pass over its `iter_batches()` or `iter_rows()` is one epoch, in which
        every host gets the same number of rows.

    Raises:
        TpunbError: The run has no dataset of this name.

    Example:
        for batch in tpunb.dataset("train").iter_batches(batch_size=32):
            ...
    """
    runtime = require_runtime("dataset()")
    if name not in runtime.datasets:
        raise TpunbError(
            f"This run has no dataset {name!r}; it has {', '.join(map(repr, runtime.datasets)) or 'none'}. "
            f"Give it one with --dataset {name}=VAR, or datasets={{{name!r}: ...}}."
        )
    return runtime.datasets[name]


def build(name: str, source: DatasetSource, namespace: dict[str, Any]) -> Any:
    """Makes a dataset from its source. This process must be attached to Ray."""
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    if source.kind is SourceKind.VARIABLE:
        if source.value not in namespace:
            raise TpunbError(f"There is no `{source.value}` for the dataset {name!r}, in the notebook or on host 0.")
        made = namespace[source.value]
    elif source.kind is SourceKind.LINEAGE:
        made = ray.data.Dataset.deserialize_lineage(source.value)
    else:
        made = unpack(source.value, f"the dataset {name!r}")
        made = ray.data.from_arrow(made) if source.kind is SourceKind.BLOCKS else made
    made = made() if callable(made) else made
    if not isinstance(made, ray.data.Dataset):
        raise TpunbError(
            f"The dataset {name!r} is a {type(made).__name__}. Give a ray.data.Dataset, or a function that makes one."
        )
    # One that was made in the notebook has the notebook's context.
    made.context.set_config(CONTEXT_KEY, ray.data.DataContext.get_current().get_config(CONTEXT_KEY))
    return made


def counted(data: Any) -> tuple[Any, Any]:
    """Gives `data` with an actor that counts the rows that pass, as Ray's equal split doesn't say how many it drops."""
    import ray

    class Rows:
        count = 0

        def add(self, count: int) -> None:
            self.count += count

        def take(self) -> int:
            count, self.count = self.count, 0
            return count

    counter = ray.remote(num_cpus=0)(Rows).remote()

    def count_rows(block: Any) -> Any:
        ray.get(counter.add.remote(len(block)))
        return block

    return data.map_batches(count_rows, batch_size=None, batch_format=None, zero_copy_batch=True), counter


def attach(runtime: Runtime, sources: dict[str, DatasetSource], namespace: dict[str, Any]) -> dict[str, DatasetPart]:
    """Gives this rank its part of each dataset. Rank 0 drives the datasets, and hands the others their iterators."""
    if not sources:
        return {}
    with needs_extra("train", "A dataset"):
        import ray.cloudpickle
        import ray.data
    if not ray.is_initialized():
        ray.init(logging_level="ERROR", log_to_driver=False)  # the agent has set RAY_ADDRESS
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    shards = {}
    for name, source in sources.items():
        parts: list[Any] = []
        counter = None
        if runtime.rank == 0:
            data, count = build(name, source, namespace), len(runtime.hosts)
            if source.split:
                data, counter = counted(data)
            parts = data.streaming_split(count, equal=True) if source.split else [data.materialize().iterator()] * count
        theirs = broadcast([ray.cloudpickle.dumps(part) for part in parts[1:]])
        iterator = pickle.loads(theirs[runtime.rank - 1]) if runtime.rank else parts[0]
        shards[name] = DatasetPart(runtime, name, iterator, source.split, counter, keep_alive=parts)
    return shards


class DatasetPart:
    """A `ray.data.DataIterator` whose epochs report the rows that they leave out."""

    def __init__(
        self, runtime: Runtime, name: str, iterator: Any, is_split: bool, counter: Any, keep_alive: Any = None
    ) -> None:
        self._runtime, self._name, self._iterator, self._counter = runtime, name, iterator, counter
        self._is_split, self._keep_alive = is_split, keep_alive
        self._last_dropped = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __repr__(self) -> str:
        return f"<this host's part of the dataset {self._name!r}>"

    def iter_batches(self, **options: Any) -> _Epochs:
        """Takes the options of Ray's `iter_batches`. Every host gets the same number of rows, and so of batches."""
        return _Epochs(self, "iter_batches", options)

    def iter_rows(self) -> _Epochs:
        return _Epochs(self, "iter_rows", {})

    def _epoch(self, method: str, options: dict[str, Any]) -> Iterator[Any]:
        import ray

        # Ray starts an epoch once all hosts ask for it, where the guard couldn't see one that never does.
        if self._is_split and self._runtime.guard.state:
            tally(f"dataset({self._name!r})", None)
        if self._counter:
            ray.get(self._counter.take.remote())  # the rows of an epoch that was left early
        rows = 0
        for item in getattr(self._iterator, method)(**options):
            rows += 1 if method == "iter_rows" else len(next(iter(item.values())) if isinstance(item, dict) else item)
            yield item
        if self._counter:
            total = ray.get(self._counter.take.remote())
            dropped = total - rows * len(self._runtime.hosts)
            if dropped > 0 and dropped != self._last_dropped:
                self._runtime.note(
                    f"Dataset {self._name!r}: {dropped:,} of {total:,} rows are dropped in an epoch, so that all "
                    f"hosts get {rows:,}."
                )
            self._last_dropped = dropped


class _Epochs:
    """An iterable that makes one pass over a dataset each time it is iterated over."""

    def __init__(self, shard: DatasetPart, method: str, options: dict[str, Any]) -> None:
        self._args = shard, method, options

    def __iter__(self) -> Iterator[Any]:
        shard, method, options = self._args
        return shard._epoch(method, options)
