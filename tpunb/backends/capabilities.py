"""What a backend may offer beyond its core. An object or a module with the right functions is a capability."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple, Protocol

import numpy as np

from tpunb.arrays.layout import MeshInfo
from tpunb.arrays.printing import Piece
from tpunb.arrays.values import Positions
from tpunb.backends.training import Peers
from tpunb.guard.guard import Guard, Held
from tpunb.guard.origins import Maker, Origin
from tpunb.guard.votes import Group
from tpunb.model.generations import SliceType
from tpunb.model.stacks import Place
from tpunb.planning.records import Compiled
from tpunb.profiling.capture import Tracer


class Launches(Protocol):
    """The framework lets the guard see each launch. Without this, only steps and host collectives are voted on."""

    def install(self, guard: Guard) -> str | None:
        """Has the framework tell the guard of its launches, arrays and waits. Returns a warning if that falls short."""

    def origin(self, leaf: Any) -> tuple[Group, Origin] | None:
        """The ranks that hold an array, and where it came from. It is None unless this rank and others hold it."""

    def origins(self, value: Any, quickly: bool) -> Held:
        """The same for each such array in `value`.

        With `quickly`, it passes over arrays that it would have to read, and over long containers of other things.
        """

    def own_value(self, value: Any) -> Maker | None:
        """Describes an array that this host has for itself. It is None for one that is large or not computed yet."""

    def is_launching(self, frame: FrameType) -> bool:
        """Whether this frame may be between a vote and its launch, where it must not be interrupted."""


# Takes a name for the selection, its positions, this rank's pieces and the ranks that have the rest.
AskForPieces = Callable[[tuple[int, ...], Sequence[Positions], list[Piece], frozenset[int]], list[Piece]]


class ArrayPrinting(Protocol):
    """The framework's own text for an array that spans hosts has no values, and tpunb can supply them."""

    def install(self, ask: AskForPieces) -> None: ...

    def find_pieces(self, name: tuple[int, ...], wanted: Sequence[Positions]) -> list[Piece] | None:
        """This rank's pieces of what another has asked for, or None if it lacks the array. Any thread may call this."""


class Donation(Protocol):
    """A call can take its arguments' buffers over, and so delete them."""

    def holds_donated(self, value: Any) -> bool: ...

    def signature(self, value: Any) -> Hashable:
        """Something that is equal for two values that have the same arrays by path, shape and dtype."""


class Parking(Protocol):
    """Arrays can wait in the host's memory while the devices need their room. A copy there takes each one's place."""

    def offer(self, owners: Sequence[Any]) -> None:
        """From now on, what only these objects lead to is parked whenever the devices run short."""

    def offering(self, owners: Sequence[Any]) -> AbstractContextManager[None]:
        """The same, for a while."""

    def note_new_idle(self) -> None:
        """Says that those objects, or garbage, may hold more arrays than before."""

    def make_way_for_twin(self, value: Any, owners: Sequence[Any]) -> int:
        """Parks the arrays of `value`, wherever `owners` hold them, unless there is room for as much again.

        Returns the bytes that it has moved.
        """

    def bring_back(self, owners: Sequence[Any], is_pressing: bool) -> int:
        """Returns the parked arrays of `owners` to the devices, and gives the bytes for which there is no room.

        If it `is_pressing`, it parks others to make room.
        """

    def may_have_more_room(self) -> bool:
        """Whether memory has been freed, or more may be parked, since `bring_back` last left arrays behind."""

    def advice_on(self, message: str) -> str:
        """What to tell the user if an error with this message may come from a parked array, and otherwise nothing."""


class LazyTensors(Protocol):
    """The framework records operations and launches them later. So one rank must not read an array alone."""

    def install(self, guard: Guard) -> None:
        """Has the guard compare what the ranks launch, as far as the framework shows it."""

    def is_on_device(self, value: Any) -> bool:
        """Whether it is a device's tensor. This launches nothing, while `as_array` launches what is pending."""

    def flush(self) -> None:
        """Launches what has only been recorded. All ranks call this at the same place."""

    def take_readings(self) -> int:
        """How many scalars `read_later` has added to the next program since the last call. All ranks must agree."""

    def counters(self) -> dict[str, int]:
        """What a dashboard should count, such as compilations. Any thread may call this."""


class TraceCache(Protocol):
    """The framework remembers what it has traced by the Python function."""

    def clear_caches(self) -> None:
        """Drops what was traced, as its code has been reloaded."""


class GlobalState(Protocol):
    """A module that reads and writes something which the framework keeps outside all variables."""

    __name__: str

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


class ArrayBuilder(Protocol):
    """Arrays can be made from shards, and described without their data."""

    def from_shards(
        self, like: Any, shape: tuple[int, ...], dtype: Any, dims: list[int | None], shards: dict[int, Any]
    ) -> Any:
        """An array made of NumPy shards, given by device id. Its dimension n is split as `like`'s `dims[n]` is."""

    def abstract(self, leaf: Any) -> Any:
        """The framework's description of an array without its data."""


class Compiler(Protocol):
    """A call can be compiled without being run."""

    def compile_call(self, function: Any, args: tuple, kwargs: dict[str, Any], wanted: bool) -> Compiled | None:
        """Runs nothing and donates nothing. All ranks call this, and only one has `wanted` and needs the result."""

    def is_compiled(self, value: Any) -> bool:
        """Whether it is a function that was compiled ahead of time, and so is never traced again."""


class Planning(Protocol):
    """A live call can be compiled for another slice."""

    def make_portable(
        self, function: Any, args: tuple, kwargs: dict[str, Any], name: str
    ) -> tuple[Any, MeshInfo | None]:
        """The call without its data and its devices, and the mesh that it lies on."""


class Collectives(Protocol):
    """One collective can be run on an array, for `%tpu_collective`."""

    def run_collective(self, op: str, array: Any, axes: tuple[str, ...], dim: int | None, shift: int) -> Any: ...

    def collective_timer(self, op: str, value: Any, axes: tuple[str, ...], elements: int) -> Callable[[int], float]:
        """A function that runs the collective a given number of times, and returns the seconds that one took."""


class Profiler(Protocol):
    """The framework can trace what the devices do."""

    def start_tracer(self) -> Tracer:
        """Raises a TpunbError if the user's own trace is running."""

    def wait_for_devices(self) -> None:
        """Returns once this rank's devices have done all that was launched."""


class Fence(Protocol):
    """A place in the devices' queue. Any thread may ask about it. One behind a program that failed is reached too."""

    def is_ready(self) -> bool: ...

    def wait(self) -> None: ...


class DeviceQueue(Protocol):
    """The host runs ahead of its devices, and can find out how far they have got."""

    def prepare(self) -> None:
        """Does what would otherwise slow the first `fence`."""

    def fence(self) -> Sequence[Fence] | None:
        """Fences behind all that was launched since the last call, or None if it can't make them.

        It involves no other host, and doesn't wait. A fence may be ready only once somebody has waited for it.
        """

    def wait_for_each_device(self) -> None:
        """Waits as long as a program of one device would. It needs `prepare`, and doesn't affect `fence`."""

    def is_awaited_at(self, place: Place) -> bool:
        """Whether a thread that is innermost at this place waits for the devices."""


class Mutability(enum.Enum):
    """Whether an object changes in place, so that going back to a copy should write into it."""

    NONE = enum.auto()
    HOLDER = enum.auto()  # such as a module
    PART = enum.auto()  # only inside a holder
    ARRAY = enum.auto()  # such as a `jax.Ref`, which holds no parts


Shards = dict[Hashable, Callable[[], np.ndarray]]  # a function that reads each distinct local shard, by its place


class Copying(Protocol):
    """What copies in memory need: reading arrays, building them again, and writing into objects."""

    def describe_array(self, value: Any) -> Any:
        """All that `build` needs apart from the shards, or None if it is no array. Raises if it can't be copied."""

    def mark_of(self, array: Any) -> Hashable:
        """Something that is equal only for arrays with the same contents."""

    def local_bytes(self, array: Any) -> int: ...

    def shards_of(self, values: Sequence[Any], overlaps: bool) -> list[Shards]:
        """Any thread may read them. With `overlaps` it may do so after the arrays have been changed or donated."""

    def build(self, description: Any, read: Callable[[Hashable], np.ndarray]) -> Any:
        """`read` gives the bytes of the shard at a place."""

    def device_id(self, value: Any) -> Hashable | None:
        """An integer for one of the slice's devices, something else for another device, and None for other values."""

    def device(self, key: Any) -> Any: ...

    def mutability(self, value: Any) -> tuple[Mutability, Hashable]:
        """The second part is equal for objects that can be written into each other."""

    def overwrite(self, target: Any, source: Any) -> None: ...

    def reduce(self, value: Any) -> Any:
        """A `__reduce__` value for an object of the framework's whose own would not do. Otherwise None."""

    def features_of(self, value: Any) -> Sequence[Any] | None:
        """All in which an object of the framework's, such as a jitted function, can differ from another. Or None."""

    def carry(self, value: Any, what: str, reduce: Callable[[Any], Any]) -> Callable[[], Any]:
        """Pickles a class, and gives a function that unpickles it. That function can be pickled plainly."""


class GradientGathering(Protocol):
    """`tpunb.all_gather` can gather the framework's arrays itself, and let gradients flow back."""

    def gather_array(self, value: Any, sync_grads: bool, peers: Peers) -> list[Any] | None:
        """Each rank's array. None means that `value` is to be pickled like any other."""


class RayTrainJobs(Protocol):
    """The backend works in a process whose runtime Ray Train starts."""

    def listen_only_on(self, ip: str) -> None:
        """Keeps the runtime to this address, whoever starts it."""

    def take_place(self, kind: SliceType) -> tuple[int, int]:
        """Finishes the start on a slice of that type. Returns this rank, and the number of ranks."""


class Launched(NamedTuple):
    """A program that might be a training step."""

    key: Hashable  # is the same for each compilation of one function
    weight: tuple[int, int]  # the bytes that it takes and gives back, as a step does its state; and all that it takes
    is_users: bool  # its function is not a library's
    is_state: Callable[[Any], bool]  # whether an array has a type that it both takes and gives
    trains: bool = True  # it computes a gradient, or gives back changed what it took. An evaluation does neither
    learns: bool = False  # it computes a gradient
    gives_gradients: bool = False
    takes: frozenset[Hashable] = frozenset()  # the types of its arguments
    state: tuple[Hashable, ...] = ()  # those that it gives back changed, the largest first


OnLaunch = Callable[[Launched, Sequence[Any]], None]  # is also given the arrays that the launch fills


class Scripts(Protocol):
    """What `%tpu_run` needs, and any loop that doesn't mark its steps. Every backend has it."""

    @property
    def startup_variables(self) -> tuple[str, ...]:
        """How the names of the environment variables begin that the framework reads only when it starts."""

    def hosting(self) -> AbstractContextManager[None]:
        """Surrounds a script, and then puts back the framework's settings."""

    def watching(self, on_launch: OnLaunch) -> AbstractContextManager[None]:
        """Tells of this thread's launches for a while."""

    def take_result(self) -> Any:
        """What the latest launch returned, if that donated its arguments. Otherwise, and from then on, None."""

    def answer_about_preemption(self, has_reached: Callable[[int], bool]) -> None:
        """Has the framework ask `has_reached` whether all hosts are to save at a step. It is called once."""
