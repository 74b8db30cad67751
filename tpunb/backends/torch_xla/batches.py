"""Splits a DataLoader's batches among the ranks, and puts each rank's batches on its devices."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from tpunb.backends.torch_xla.world import world
from tpunb.backends.training import Peers, StagedBatch
from tpunb.model.errors import TpunbError


def _own_batches(loader: Any, peers: Peers) -> Iterable[Any]:
    """Returns this rank's share of a DataLoader. Of n ranks, rank r takes batches r, r + n, and so on.

    All ranks must draw the batches in the same order. Unless the dataset is an `IterableDataset`, a round of n batches
    is dropped if it is incomplete or ends with a short batch.
    """
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if peers.count == 1 or isinstance(sampler, DistributedSampler):
        return loader
    if isinstance(loader.dataset, IterableDataset):
        peers.note(
            f"Each rank keeps one in {peers.count} of its batches. If the data is already split, pass iter(loader)."
        )
        return itertools.islice(loader, peers.rank, None, peers.count)
    source = "sampler" if loader.batch_sampler is None else "batch_sampler"
    generator = getattr(sampler, "generator", None)
    # All ranks shuffle with rank 0's random state.
    own_seed = int(torch.randint(2**62, ()))
    own_state = generator.get_state() if generator else None
    seed, state = peers.broadcast((own_seed, own_state))
    if generator:
        generator.set_state(state)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        order = iter(getattr(loader, source))
        first = list(itertools.islice(order, peers.count))
    if any(theirs != first for theirs in peers.all_gather(first)):
        raise TpunbError(
            "The DataLoader's sampler gives each rank another order, so it can't be split. Seed it alike on all ranks; "
            "or, if each rank already has its own part, pass iter(loader)."
        )

    def own() -> Iterator[Any]:
        batches = itertools.chain(first, order)
        while True:
            group = list(itertools.islice(batches, peers.count))
            if len(group) != peers.count:
                return
            if loader.batch_size is None or len(group[-1]) == loader.batch_size:
                yield group[peers.rank]

    with contextlib.suppress(TypeError):  # a sampler need not have a length, and then there is no note
        dropped = len(sampler) % (loader.batch_size * peers.count) if loader.batch_size else 0
        if dropped:
            peers.note(
                f"{dropped:,} of {len(sampler):,} rows are dropped in an epoch, so that all ranks get equal batches."
            )
    split = copy.copy(loader)
    vars(split).update({source: own()}, _iterator=None, persistent_workers=False)  # DataLoader's setters forbid it
    return split


class _Rows:
    """An input sharding for tensors with any number of dimensions. Each host gives the rows of its own devices."""

    is_widened = True  # tells the guard in gloo.py that `_finish` gathers the whole batch

    def __init__(self, minibatch: bool = True) -> None:
        count = xr.global_runtime_device_count()
        self._mesh, self.minibatch = xs.Mesh(np.arange(count), (count,), ("rows",)), minibatch

    def xla_spec(self, tensor: Any) -> Any:
        spec = ("rows", *[None] * (tensor.ndim - 1))
        return xs.ShardingSpec(self._mesh, spec, self.minibatch).xla_spec(tensor) if tensor.ndim else None


def _as_tensors(batch: Any) -> Any:
    """Converts a batch's numeric NumPy arrays to tensors. Under SPMD, checks that the rows divide among the devices."""
    local = xr.addressable_runtime_device_count()

    def convert(path: Any, leaf: Any) -> Any:
        leaf = torch.tensor(leaf) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" else leaf
        if not world.per_chip and isinstance(leaf, torch.Tensor) and leaf.ndim and len(leaf) % local:
            raise TpunbError(
                f"batch{pytree.keystr(path)} has {len(leaf)} rows, which don't divide among this host's {local} "
                "devices. Choose another batch size, or drop a short last batch."
            )
        return leaf

    return pytree.tree_map_with_path(convert, dict(batch) if hasattr(batch, "keys") else batch)


def _finish(batch: Any, sharding: Any) -> Any:
    """Gives a batch on the devices its wanted sharding. In a simulation, it first gathers all hosts' rows."""

    def place(tensor: Any, spec: Any) -> Any:
        if world.widen and tensor.ndim:
            (tensor,) = xm.send_cpu_data_to_device(world.widen(tensor), tensor.device, _Rows(minibatch=False))
        if spec is not None and tensor.ndim:
            tensor = tensor + 0  # a result can take another sharding than its input has
            padded_spec = (*spec.partition_spec, *[None] * tensor.ndim)
            xs.mark_sharding(tensor, spec.mesh, padded_spec[: tensor.ndim])
        return tensor

    if isinstance(sharding, dict):
        return {key: _finish(value, sharding.get(key)) for key, value in batch.items()}
    return pytree.tree_map_only(torch.Tensor, functools.partial(place, spec=sharding), batch)


def stage_batches(
    batches: Iterable[Any], sharding: Any, prefetch: int, peers: Peers
) -> Callable[[], StagedBatch | None]:
    """Starts to load batches onto the devices. Returns a function that gives the next one, or None after the last."""
    if isinstance(sharding, dict):
        specs = list(sharding.values())
    elif sharding is None:
        specs = []
    else:
        specs = [sharding]
    if specs and (world.per_chip or not all(isinstance(spec, xs.ShardingSpec) for spec in specs)):
        raise TpunbError(
            f"shard_batches() can't use {sharding!r}. Under SPMD give a ShardingSpec, a dict of them, or nothing; "
            "under --per-chip, nothing."
        )
    source = map(_as_tensors, _own_batches(batches, peers) if isinstance(batches, DataLoader) else batches)
    sizes = {"loader_prefetch_size": prefetch, "device_prefetch_size": prefetch}
    loader = MpDeviceLoader(source, torch_xla.device(), input_sharding=None if world.per_chip else _Rows(), **sizes)
    on_devices = iter(loader)

    def take() -> StagedBatch | None:
        batch = next(on_devices, None)
        if batch is None:
            return None
        # Under --per-chip each rank compiles for its own shapes, so they need not agree.
        leaves = () if world.per_chip else pytree.tree_leaves_with_path(batch)
        shapes = (
            f"{pytree.keystr(path)} {list(leaf.shape)}" for path, leaf in leaves if isinstance(leaf, torch.Tensor)
        )
        return StagedBatch(", ".join(shapes), functools.partial(_finish, batch, sharding))

    # Closing happens on a thread, because it waits for the user's source, which may be stalled.
    closing = threading.Thread(target=loader._parallel_loader.close, name="tpunb-batches", daemon=True)
    weakref.finalize(take, closing.start).atexit = False
    return take
