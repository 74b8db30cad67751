"""What tpunb needs from a framework."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import numpy as np

from tpunb.arrays.layout import Index, Layout, MeshInfo
from tpunb.guard.votes import Group
from tpunb.model.hosts import Device, ProcessConfig
from tpunb.planning.records import Compiled


@dataclass(frozen=True)
class Joined:
    rank: int
    framework: str
    devices: tuple[Device, ...]  # this rank's own
    stand_in: str = ""  # what is replaced, where the devices are CPUs


@dataclass(frozen=True)
class Program:
    """A compiled program that spans hosts."""

    ranks: Group  # that own its devices
    identity: bytes
    what: str


@dataclass(frozen=True)
class LocalShard:
    device: int
    index: Index
    is_first_replica: bool
    read: Callable[..., np.ndarray]  # copies it to the host; or, given a NumPy index, only that part


@dataclass(frozen=True)
class StagedBatch:
    """A host's rows, on its own devices."""

    description: str  # must be the same on all hosts
    finish: Callable[[], Any]  # makes it the global batch, which may launch programs across hosts


class Peers(Protocol):
    """The other ranks, as the cell's own thread reaches them."""

    rank: int
    count: int

    def all_gather(self, value: Any) -> list[Any]: ...

    def broadcast(self, value: Any) -> Any:
        """Rank 0's."""

    def note(self, text: str) -> None: ...


class CheckpointStore(Protocol):
    directory: Any  # like a pathlib.Path

    def open(self, keep: int | None, key: str, peers: Peers) -> None:
        """`key` is this store's own on all ranks, so that two can save at once."""

    def steps(self) -> list[int]: ...

    def reload(self) -> None:
        """Looks again for steps that others have saved."""

    def saved_once(self, state: Any) -> dict[str, Any]:
        """By path, the parts that each rank has for itself, and of which only one rank's are kept."""

    def save(self, step: int, state: Any) -> None:
        """Returns once `state` may be changed, and goes on writing."""

    def restore(self, step: int, like: Any) -> Any: ...

    def wait(self) -> None: ...


class DeviceArray(Protocol):
    """A framework's array. Nothing here launches a program across hosts."""

    shape: tuple[int, ...]
    dtype: np.dtype  # of the data that `pieces` and `shards` give

    @property
    def is_deleted(self) -> bool: ...

    @property
    def is_whole(self) -> bool:
        """Whether this rank holds all of it."""

    def is_ready(self) -> bool: ...

    def pieces(self) -> Iterator[tuple[Index, np.ndarray]]:
        """All of it if this rank holds that, and otherwise the shards whose first replica is here."""

    def shards(self) -> list[LocalShard]: ...

    def buffers(self) -> dict[tuple[int, int], int]:
        """Maps each local shard's device id and buffer address to its size in bytes."""


class Backend(Protocol):
    is_lazy: bool  # reading an array may launch a program, so one rank mustn't do it alone
    readings: int  # scalars that `read_later` has added to a program which all ranks launch at the next `flush`

    def join(self, seat: ProcessConfig) -> Joined:
        """Starts the runtime. All ranks call this at once."""

    def listen_only_on(self, ip: str) -> None:
        """Keeps the runtime to this address, whoever starts it."""

    def place(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""

    def guard_launches(self, before_launch: Callable[[Program], None]) -> str | None:
        """Has `before_launch` called once arguments are checked. Returns a warning if it falls short."""

    def is_launching(self, frame: FrameType) -> bool:
        """Whether this frame may be between an agreement and its launch."""

    def is_framework(self, frame: FrameType) -> bool: ...

    def leaves(self, value: Any) -> list[tuple[str, Any]]:
        """The arrays in `value`, abstract ones too, each with its path."""

    def map_leaves(self, function: Callable[[str, Any], Any], value: Any) -> Any:
        """`value` with each of its leaves, array or not, replaced by `function(path, leaf)`."""

    def holds_donated(self, value: Any) -> bool: ...

    def signature(self, value: Any) -> Hashable:
        """Equal for two values that have the same arrays by path, shape and dtype."""

    def as_array(self, value: Any) -> DeviceArray | None: ...

    def as_record(self, value: Any, devices: Mapping[int, Device]) -> Any:
        """A record for a device, mesh or sharding, and None for anything else."""

    def layout(self, leaf: Any) -> Layout: ...

    def mesh(self, value: Any) -> MeshInfo | None:
        """The mesh that `value` is, or lies on."""

    def abstract(self, leaf: Any) -> Any:
        """The framework's description of an array without its data."""

    def from_shards(
        self, like: Any, shape: tuple[int, ...], dtype: Any, dims: list[int | None], shards: dict[int, Any]
    ) -> Any:
        """An array made of NumPy shards by device id. Its dimension n is split as `like`'s `dims[n]`."""

    def live_arrays(self) -> list[DeviceArray]: ...

    def memory(self) -> dict[int, tuple[int, int]]:
        """Each local device's bytes in use and capacity; empty where the runtime doesn't measure them."""

    def usage(self) -> dict[str, Any]:
        """Memory and load of the local devices. Any thread may call this."""

    def read_later(self, scalar: Any) -> Any:
        """A copy that no donation can delete, with `is_ready()`. Making it doesn't wait for the device."""

    def forget_compiled(self) -> None:
        """Drops what was traced from code that has since been reloaded."""

    def compile_seconds(self) -> float:
        """How long this process has spent tracing and compiling."""

    def flush(self) -> None:
        """Launches whatever a lazy framework has only recorded. All ranks call this at the same place."""

    def counters(self) -> dict[str, int]:
        """What a dashboard should count, such as compilations. Any thread may call this."""

    def to_numpy(self, leaf: Any) -> np.ndarray: ...

    def gather_array(self, value: Any, sync_grads: bool, peers: Peers) -> list[Any] | None:
        """Each rank's array; or None, to have `value` pickled like any other."""

    def stage_batches(
        self, batches: Iterable[Any], sharding: Any, prefetch: int, peers: Peers
    ) -> Callable[[], StagedBatch | None]:
        """A function that gives this rank's next batch, and None at the end."""

    def checkpoint_store(self, directory: str) -> CheckpointStore: ...

    def compile_call(self, function: Any, args: tuple, kwargs: dict[str, Any], wanted: bool) -> Compiled | None:
        """Runs and donates nothing. All ranks call this, and one wants the result."""

    def make_portable(
        self, function: Any, args: tuple, kwargs: dict[str, Any], name: str
    ) -> tuple[Any, MeshInfo | None]:
        """The call without its data and its devices, for a plan; and the mesh that it lies on."""

    def run_collective(self, op: str, array: Any, axes: tuple[str, ...], dim: int | None, shift: int) -> Any: ...

    def collective_timer(self, op: str, value: Any, axes: tuple[str, ...], elements: int) -> Callable[[int], float]:
        """A function that runs it so many times on `value`'s mesh, and returns the seconds that one took."""
