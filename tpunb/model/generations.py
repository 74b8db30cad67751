"""TPU generations and the geometry of their slices."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass

from tpunb.model.errors import ConnectError

GIB = 2**30
Coords = tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    """The published figures of a TPU generation, per chip. `None` means that a figure is unknown."""

    name: str
    ray_name: str
    cores_in_name: int  # what one chip adds to the number in a type's name
    devices_per_chip: int
    dimensions: int
    max_chips: int
    hbm_bytes: int
    bf16_flops: float
    link_bytes_per_second: float | None  # for one link, in one direction
    hbm_bytes_per_second: float

    @property
    def device_bytes(self) -> int:
        """One device's share of the chip's published memory."""
        return self.hbm_bytes // self.devices_per_chip

    @property
    def usable_bytes(self) -> int:
        """The memory of one device that programs may use, as libtpu reports it."""
        return int(_USABLE_GIB[self.name] * GIB)

    @property
    def matrix_unit(self) -> int:
        """The side of the square of numbers that the chip multiplies at a time."""
        return 256 if self.name in ("v6e", "tpu7x") else 128


GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v2", "v2", 2, 2, 2, 256, 16 * GIB, 46e12, None, 716e9),
        Generation("v3", "v3", 2, 2, 2, 1024, 32 * GIB, 140e12, 100e9, 825e9),
        Generation("v4", "v4", 2, 1, 3, 4096, 32 * GIB, 275e12, 45e9, 1230e9),
        Generation("v5e", "v5litepod", 1, 1, 2, 256, 16 * GIB, 197e12, 45e9, 820e9),
        Generation("v5p", "v5p", 2, 1, 3, 6144, 95 * GIB, 459e12, 90e9, 2765e9),
        Generation("v6e", "v6e", 1, 1, 2, 256, 32 * GIB, 918e12, 90e9, 1640e9),
        Generation("tpu7x", "v7x", 2, 2, 3, 9216, 192 * GIB, 2307e12, 100e9, 7400e9),
    )
}
_USABLE_GIB = {"v2": 7.48, "v3": 15.48, "v4": 30.75, "v5e": 15.748, "v5p": 95.74, "v6e": 31.24, "tpu7x": 94.75}
_SPELLINGS = {"v5litepod": "v5e", "v5lite": "v5e", "v7x": "tpu7x", "7x": "tpu7x", "trillium": "v6e"}
_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16), (16, 32), (32, 32))
_SMALL_CUBES = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))


@dataclass(frozen=True)
class SliceType:
    """A TPU generation in one topology, such as v6e in 4x4.

    Attributes:
        generation: The generation, with its published figures per chip.
        topology: The number of chips along each physical axis, such as (4, 4).
        chips_per_host: The number of chips on each host.
        chips: The number of chips in the slice.
        hosts: The number of hosts in the slice.
        devices_per_host: The number of devices on each host. Some generations have two devices per chip.
        devices: The number of devices in the slice.
        name: The name of the type, such as "v5e-16".
        ray_name: The name that Ray uses for the type, such as "v5litepod-16".
        topology_name: The topology as text, such as "4x4".
        wraparound: Whether each physical axis is a ring, or None if that isn't published.
    """

    generation: Generation
    topology: Coords
    chips_per_host: int

    @property
    def chips(self) -> int:
        return math.prod(self.topology)

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @property
    def devices_per_host(self) -> int:
        return self.chips_per_host * self.generation.devices_per_chip

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def name(self) -> str:
        return f"{self.generation.name}-{self.chips * self.generation.cores_in_name}"

    @property
    def ray_name(self) -> str:
        return f"{self.generation.ray_name}-{self.chips * self.generation.cores_in_name}"

    @property
    def topology_name(self) -> str:
        return _spell(self.topology)

    @property
    def wraparound(self) -> tuple[bool, ...] | None:
        """Whether each physical axis is a ring, or None if that isn't published."""
        if self.generation.name in ("v2", "v3"):
            return None
        if self.generation.dimensions == 2:
            return tuple(size == 16 for size in self.topology)
        return (all(size % 4 == 0 for size in self.topology),) * 3

    def locate(self, host: int, local_device: int) -> tuple[Coords, int]:
        """Returns the chip coordinates (x, y, z) and the core of one of a host's devices, in libtpu's order."""
        bounds = (*self.topology, 1)[:3]
        block = bounds if self.hosts == 1 else (2, 2, 1)  # the shape of one host's chips
        chip, core = divmod(local_device, self.generation.devices_per_chip)
        host_grid = tuple(size // step for size, step in zip(bounds, block))
        host_at, chip_at = _unravel(host, host_grid), _unravel(chip, block)
        return tuple(place * step + offset for place, step, offset in zip(host_at, block, chip_at)), core


def _unravel(index: int, bounds: Coords) -> Coords:
    """Turns an index into (x, y, z) coordinates in a grid of size `bounds`. x changes fastest."""
    return index % bounds[0], index // bounds[0] % bounds[1], index // (bounds[0] * bounds[1])


def _spell(topology: Coords) -> str:
    return "x".join(map(str, topology))


def topologies(generation: Generation) -> list[Coords]:
    """Returns every topology of a generation, smallest first. Among topologies of one size, the usual one is first."""
    if generation.dimensions == 2:
        absent = ((1, 1), (2, 4)) if generation.cores_in_name == 2 else ()
        return [t for t in _FLAT if t not in absent and math.prod(t) <= generation.max_chips]
    limit = generation.max_chips
    cubes = (
        (x, y, z)
        for x, y in itertools.combinations_with_replacement(range(4, 52, 4), 2)
        for z in range(y, limit // (x * y) + 1, 4)
    )
    one_chip = [(1, 1, 1)] if generation.name == "tpu7x" else []
    return [*one_chip, *_SMALL_CUBES, *sorted(cubes, key=lambda t: (math.prod(t), sum(t)))]


def larger_types(kind: SliceType) -> list[SliceType]:
    """Returns the larger types of the same generation, smallest first, each in its usual topology."""
    generation = kind.generation
    sizes = dict.fromkeys(math.prod(shape) for shape in topologies(generation) if math.prod(shape) > kind.chips)
    return [parse_type(f"{generation.name}-{chips * generation.cores_in_name}") for chips in sizes]


def parse_generation(text: str) -> tuple[Generation, int | None]:
    """Splits a type's name into its generation and its number, if it has one."""
    match = re.fullmatch(r"(?:tpu-)?([a-z0-9]+)(?:-([0-9]{1,9}))?", text.strip().lower().replace("_", "-"))
    generation = match and GENERATIONS.get(_SPELLINGS.get(match[1], match[1]))
    if not match or not generation:
        raise ConnectError(
            f"Unknown TPU type {text!r}. Write a generation ({', '.join(GENERATIONS)}) "
            "and a size, such as v6e-16 or v5p-32."
        )
    return generation, int(match[2]) if match[2] else None


def parse_type(text: str, topology: str | None = None, chips_per_host: int | None = None) -> SliceType:
    """Reads a type such as `v6e-16` or `v5litepod-16`, or a generation such as `TPU-V6E` with a topology.

    Raises ConnectError if there is no such type.
    """
    generation, number = parse_generation(text)
    known = topologies(generation)

    def size(shape: Coords) -> int:
        return math.prod(shape) * generation.cores_in_name

    if topology is not None:
        shape = _parse_topology(topology, generation, known)
        if number not in (None, size(shape)):
            raise ConnectError(
                f"Topology {topology} is a {generation.name}-{size(shape)}, not a {text}. "
                "Drop --topology, or change the type."
            )
    elif number is None:
        raise ConnectError(
            f"{text!r} names a generation but no size. Write {generation.name}-{size(known[3])}, "
            f"or add --topology {_spell(known[3])}."
        )
    elif matching := [shape for shape in known if size(shape) == number]:
        shape = matching[0]
    else:
        sizes = {size(shape) for shape in known}
        nearest = sorted(sizes, key=lambda n: abs(n - number))[:3]
        names = ", ".join(f"{generation.name}-{n}" for n in sorted(nearest))
        raise ConnectError(f"There is no {text}. The nearest sizes are {names}.")
    chips = math.prod(shape)
    one_host = chips <= (8 if generation.cores_in_name == 1 else 4)
    usual_per_host = chips if one_host else 4
    return SliceType(generation, shape, min(chips, chips_per_host or usual_per_host))


def _parse_topology(text: str, generation: Generation, known: list[Coords]) -> Coords:
    if re.fullmatch(r"[0-9]{1,5}(x[0-9]{1,5}){1,2}", text.strip().lower()):
        shape = tuple(map(int, text.lower().split("x")))
        # Whole 4x4x4 cubes can be joined in any order.
        if shape in known or (min(shape) >= 4 and len(shape) == 3 and tuple(sorted(shape)) in known):
            return shape
    examples = ", ".join(map(_spell, known[:8])) + (" and larger ones" if len(known) > 8 else "")
    raise ConnectError(f"{generation.name} has no topology {text!r}. Use one of {examples}.")
