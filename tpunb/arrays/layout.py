"""Records that describe how arrays lie on devices."""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from tpunb.model.errors import TpunbError

Index = tuple[slice, ...]
Spans = tuple[tuple[int, int], ...]  # for each dimension, a start and a stop
Spec = tuple[tuple[str, ...], ...]  # for each dimension, the mesh axes that split it
# The mesh axis across simulated hosts that each compute all of the work that real hosts would share.
STAND_IN_AXIS = "(hosts)"


class LayoutKind(enum.StrEnum):
    """How an array's place on the devices is described."""

    NAMED = "named"  # by a mesh and a partition spec
    SINGLE = "single"  # it is on one device
    COMPILER = "compiler"  # by a sharding that the compiler chose, which has no axis names
    PER_HOST = "per-host"  # each host has an array of its own
    CPU = "cpu"  # it is in the host's memory
    UNPLACED = "unplaced"  # it is abstract, and has no sharding
    UNKNOWN = "unknown"  # its layout's `problem` says why


_KIND_NAMES = {
    LayoutKind.SINGLE: "one device",
    LayoutKind.PER_HOST: "one in each process",
    LayoutKind.CPU: "in host memory",
    LayoutKind.UNPLACED: "no sharding",
    LayoutKind.UNKNOWN: "unknown",
}


@dataclass(frozen=True)
class MeshInfo:
    """A mesh of devices, described without any framework's objects."""

    axis_names: tuple[str, ...]
    axis_sizes: tuple[int, ...]
    device_ids: tuple[int, ...]  # row-major; empty for an abstract mesh
    explicit: tuple[str, ...] = ()  # the names of the axes whose type is explicit
    manual: tuple[str, ...] = ()

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.axis_sizes))

    def positions(self) -> dict[int, dict[str, int]]:
        """Returns each device's position along each axis, by device id and then by axis name."""
        places = itertools.product(*map(range, self.axis_sizes))
        return {device: dict(zip(self.axis_names, place)) for device, place in zip(self.device_ids, places)}

    def groups(self, axes: tuple[str, ...]) -> list[list[int]]:
        """Returns the groups of devices that differ only along `axes`. Each group is ordered along those axes."""
        groups: dict[tuple[int, ...], list[tuple[list[int], int]]] = {}
        for device, at in self.positions().items():
            others = tuple(at[name] for name in self.axis_names if name not in axes)
            groups.setdefault(others, []).append(([at[name] for name in axes], device))
        return [[device for _, device in sorted(group)] for group in groups.values()]

    def check_axes(self, axes: tuple[str, ...]) -> None:
        """Raises TpunbError unless `axes` names one or more axes of this mesh, each once."""
        if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(self.axis_names):
            given = f"Can't use {','.join(axes)!r} as axes" if axes else "No axis was named"
            raise TpunbError(f"{given}. Give --axis one or more of {', '.join(self.axis_names)}, each once.")

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.shape.items())


@dataclass(frozen=True)
class ShardingInfo:
    """A description that takes the place of a sharding inside a pulled value."""

    description: str
    mesh: MeshInfo | None = None
    spec: Spec | None = None


@dataclass(frozen=True)
class Shard:
    device: int
    host: int
    index: Index
    nbytes: int


@dataclass(frozen=True)
class Layout:
    """An array's shape, type and place on the devices, without its values.

    An array with a named sharding has `mesh` and `spec`. Any other array has `placed` instead.
    """

    shape: tuple[int, ...]
    dtype: str
    bits: int  # per element
    kind: LayoutKind
    mesh: MeshInfo | None = None
    spec: Spec = ()
    placed: tuple[tuple[int, Index], ...] = ()  # (device id, the part that the device holds) pairs
    deleted: bool = False
    abstract: bool = False
    host_memory_kind: str = ""  # such as "pinned_host", if its shards belong to devices and lie in their hosts' memory
    unreduced: tuple[str, ...] = ()  # the mesh axes along which devices hold the terms of a sum, and not copies
    reduction: str = "sum"  # or "max" or "min": what makes the array's value of those terms
    reduced: tuple[str, ...] = ()  # axes with copies, along which its gradient will be unreduced
    data_of: str = ""  # the type and the shape of the PRNG keys, if this describes their bits
    problem: str = ""  # why it can't be shown, in words that follow "It is"

    @property
    def is_offloaded(self) -> bool:
        return bool(self.host_memory_kind)

    @property
    def why_no_values(self) -> str:
        """Words that follow "It is", or nothing if the array has values."""
        return self.problem or ("deleted" if self.deleted else "abstract" if self.abstract else "")

    @property
    def in_host_memory(self) -> bool:
        return self.is_offloaded or self.kind == LayoutKind.CPU

    @property
    def device_bytes(self) -> int:
        """How much of each of its devices' own memory the array takes."""
        return 0 if self.deleted or self.in_host_memory else self.shard_bytes

    @cached_property
    def ways(self) -> tuple[int, ...]:
        """The number of parts that each dimension is split into."""
        if self.mesh:
            sizes = self.mesh.shape
            return tuple(math.prod(sizes[axis] for axis in axes) for axes in self.spec)
        dimensions = range(len(self.shape))
        return tuple(len({index[dim].start for _, index in self.placed}) or 1 for dim in dimensions)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        """The shape of one shard. It is rounded up where a dimension doesn't divide evenly."""
        return tuple(-(-size // ways) for size, ways in zip(self.shape, self.ways))

    @property
    def nbytes(self) -> int:
        return -(-math.prod(self.shape) * self.bits // 8)

    @property
    def shard_bytes(self) -> int:
        return -(-math.prod(self.shard_shape) * self.bits // 8)

    @property
    def device_count(self) -> int:
        return math.prod(self.mesh.axis_sizes) if self.mesh else len(self.placed)

    @property
    def device_ids(self) -> tuple[int, ...]:
        return self.mesh.device_ids if self.mesh else tuple(device for device, _ in self.placed)

    @property
    def terms(self) -> int:
        """The number of partial sums that make up each value. It is 1 unless the array is unreduced."""
        return math.prod(self.mesh.shape[axis] for axis in self.unreduced) if self.mesh else 1

    @cached_property
    def term_by_device(self) -> dict[int, int]:
        """Which of the partial sums each device holds. It is empty unless the array is unreduced."""
        groups = self.mesh.groups(self.unreduced) if self.mesh and self.unreduced else []
        return {device: term for group in groups for term, device in enumerate(group)}

    @property
    def partial_name(self) -> str:
        """What the devices of an unreduced array hold."""
        return {"sum": "partial sums", "max": "partial maxima", "min": "partial minima"}[self.reduction]

    @property
    def replicas(self) -> int:
        """The number of devices that hold the same values."""
        return max(1, self.device_count // (math.prod(self.ways) * self.terms))

    @property
    def replicated_over(self) -> tuple[str, ...]:
        """The mesh axes that have more than one device and along which the devices hold copies."""
        used = {axis for axes in (*self.spec, self.unreduced) for axis in axes}
        sizes = self.mesh.shape if self.mesh else {}
        return tuple(axis for axis, size in sizes.items() if size > 1 and axis not in used)

    def indices(self) -> dict[int, Index]:
        """Returns the part of the array that each device holds, by device id."""
        if not self.mesh:
            return dict(self.placed)
        sizes, steps = self.mesh.shape, self.shard_shape

        def part(dim: int, at: dict[str, int]) -> slice:
            if self.ways[dim] == 1:
                return slice(None)
            tile = 0
            for axis in self.spec[dim]:
                tile = tile * sizes[axis] + at[axis]
            return slice(min(tile * steps[dim], self.shape[dim]), min((tile + 1) * steps[dim], self.shape[dim]))

        dimensions = range(len(self.shape))
        return {device: tuple(part(d, at) for d in dimensions) for device, at in self.mesh.positions().items()}

    def is_like(self, other: Layout) -> bool:
        """Returns whether both arrays have the same shape and type, and the same part on every device."""
        if (self.shape, self.dtype, self.unreduced) != (other.shape, other.dtype, other.unreduced):
            return False
        same_spec = self.mesh is not None and (self.mesh, self.spec) == (other.mesh, other.spec)
        return same_spec or self.indices() == other.indices()

    def describe_dimension(self, dim: int, arrow: str = "→") -> str:
        """Says how one dimension is split, such as `dim 0 → data, 4 ways`."""
        if self.ways[dim] == 1:
            return f"dim {dim}: {self.shape[dim]}, not split"
        axes = " × ".join(self.spec[dim]) + ", " if self.mesh else ""
        return f"dim {dim} {arrow} {axes}{self.ways[dim]} ways"

    @cached_property
    def type_name(self) -> str:
        """The element type and the shape as text, such as `float32[8, 4]`."""
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]" if self.dtype else "unknown"

    @cached_property
    def spec_name(self) -> str:
        """The sharding as short text, such as `P(data, None)`, `replicated` or `one device`."""
        if self.mesh:
            parts = [f"({', '.join(axes)})" if len(axes) > 1 else "".join(axes) or "None" for axes in self.spec]
            marked = {"unreduced": self.unreduced, "reduced": self.reduced}
            marks = [f"{word}={{{', '.join(axes)}}}" for word, axes in marked.items() if axes]
            return f"P({', '.join(parts + marks)})" if any(self.spec) or marks else "replicated"
        if self.kind == LayoutKind.COMPILER:
            return f"split {'×'.join(map(str, self.ways))}" if math.prod(self.ways) > 1 else "replicated"
        return _KIND_NAMES[self.kind]


def bounds(index: Index, shape: tuple[int, ...]) -> Spans:
    """Returns an index as (start, stop) pairs, which can be hashed and compared."""
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape))


def format_index(index: Index) -> str:
    return "[" + ", ".join(":" if s.start is None else f"{s.start}:{s.stop}" for s in index) + "]"
