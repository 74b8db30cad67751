"""What a training loop needs from a framework: its scalars, its batches and its checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol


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

    def tally(self, value: Hashable) -> dict[Any, int]:
        """The distinct values among the ranks, each with the first rank that gave it. They must be small and plain."""

    def broadcast(self, value: Any) -> Any:
        """Gives rank 0's value to every rank."""

    def note(self, text: str) -> None: ...


class CheckpointStore(Protocol):
    """A directory of checkpoints in the framework's own format. All ranks make each call."""

    directory: Any  # like a pathlib.Path

    def open(self, keep: int | None, key: str, peers: Peers) -> None:
        """Prepares the store. `key` is the same on all ranks and no other store has it, so two can save at once."""

    def steps(self) -> list[int]: ...

    def reload(self) -> None:
        """Looks again for steps that others have saved."""

    def saved_once(self, state: Any) -> dict[str, Any]:
        """The parts of `state`, by path, that each rank has for itself, and of which only one rank's are saved.

        It is called before each save, and raises if `state` holds something that can't be saved.
        """

    def versions(self, state: Any) -> list[Any]:
        """For each array that `saved_once` leaves out, something that stays equal while the array holds the same.

        It reads no device, and keeps no array alive.
        """

    def save(self, step: int, state: Any) -> None:
        """Returns once `state` may be changed, and goes on writing."""

    def restore(self, step: int, like: Any) -> Any: ...

    def wait(self) -> None: ...

    def to_parts(self, state: Any) -> Any:
        """What a copy in memory holds of `state`. As on the disk, that is its contents and not its classes."""

    def from_parts(self, parts: Any, like: Any) -> Any:
        """Does for such a copy what `restore` does. It raises ValueError if the copy doesn't fit `like`."""


class TrainingSupport(Protocol):
    def read_later(self, array: Any) -> Any:
        """A copy of a small array that no donation can delete, with `is_ready()`. Making it doesn't wait for it."""

    def loop_launched_at(self) -> float | None:
        """When the latest program that may have a loop of steps in it was launched, by `perf_counter`."""

    def compile_seconds(self) -> float:
        """How long this process has spent tracing and compiling."""

    def stage_batches(
        self, batches: Iterable[Any], sharding: Any, prefetch: int, peers: Peers
    ) -> Callable[[], StagedBatch | None]:
        """A function that gives this rank's next batch, and None at the end."""

    def checkpoint_store(self, directory: str) -> CheckpointStore: ...
