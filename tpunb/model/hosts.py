"""Hosts, devices and the slice that they make up."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from tpunb.model.errors import TpunbError
from tpunb.model.generations import Coords, SliceType

Address = tuple[str, int]  # an IP address and a port
Hosts = str | int | Iterable[int] | None  # a user's selection, such as "0,2-3"; None means all


@dataclass(frozen=True)
class Device:
    """One device of the framework: a chip, or one of a chip's two cores."""

    id: int
    host: int
    rank: int
    kind: str
    coords: Coords = ()  # the chip's coordinates; empty where the framework doesn't know them
    core: int = 0
    slice: int = 0


@dataclass(frozen=True)
class Host:
    """One rank, and the host that it runs on. There is one rank per host, except under `per_chip`."""

    host: int
    rank: int
    worker_id: int
    hostname: str
    address: str
    pid: int
    bulk_port: int  # the port of its agent's blob store


@dataclass(frozen=True)
class ProcessConfig:
    """What a process is told before it starts its runtime, which may then give it another rank."""

    ip: str
    coordinator: tuple[str, int]
    process_id: int  # its number at the coordinator, which follows the worker ids
    cpu_rank: int  # its rank if its devices are CPUs. On a TPU, the slice chooses the rank
    count: int
    local: int
    per_chip: bool
    type: SliceType
    start_id: str  # random, and the same for the processes that start together
    hbm: int | None = None  # the bytes of each simulated device, in place of its chip's


@dataclass(frozen=True)
class SliceInfo:
    """The description of a connected slice, from `tpu.info`.

    Attributes:
        name: The slice's name in its cluster.
        type: Its type, with `name`, `generation`, `topology`, `chips` and `hosts`.
        simulated: Whether its devices are CPUs that stand for a TPU's.
        framework: The name and the version of the framework that runs on it.
        hosts: A record for each rank, with `host`, `rank`, `worker_id`, `hostname`, `address` and `pid`.
        devices: A record for each device, with `id`, `host`, `rank`, `kind`, `coords`, `core` and `slice`.
        connection: The name of the connection, if it has one.
        slice_count: How many slices of that type are joined.
    """

    name: str
    type: SliceType
    simulated: bool
    framework: str
    hosts: tuple[Host, ...]
    devices: tuple[Device, ...]
    connection: str | None = None
    warnings: tuple[str, ...] = ()
    slice_count: int = 1
    backend: str = "jax"
    stand_in: str = ""  # what the simulation replaces, beyond the devices
    start_id: str = field(default="", repr=False)  # changes with every restart

    @property
    def host_count(self) -> int:
        """The number of hosts, over all slices."""
        return self.type.hosts * self.slice_count

    @property
    def rank_noun(self) -> str:
        """What messages call a process: `host`, or `rank` if a host has several."""
        return "host" if len(self.hosts) == self.host_count else "rank"

    @property
    def title(self) -> str:
        """The slice's type as views show it, such as `simulated v6e-16`."""
        name = f"{self.slice_count} × {self.type.name}" if self.slice_count > 1 else self.type.name
        return f"simulated {name}" if self.simulated else name


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def format_ranges(numbers: Iterable[int]) -> str:
    """Writes numbers as ranges. For example, `[0, 2, 3, 4]` gives `0,2-4`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def name_hosts(numbers: Iterable[int], noun: str = "host") -> str:
    """Names some hosts, as in `host 2` or `hosts 0-3`."""
    distinct = set(numbers)
    return f"{noun}{'s' if len(distinct) != 1 else ''} {format_ranges(distinct)}"


def name_devices(ids: Iterable[int]) -> str:
    """Names some devices, as in `devices 2, 2050`. Without the space, large ids would read as one number."""
    return name_hosts(ids, "device").replace(",", ", ")


class Naming:
    """What ranks are called in this process, which serves one connection: hosts, unless a host has several."""

    rank = "host"


def name_ranks(numbers: Iterable[int]) -> str:
    return name_hosts(numbers, Naming.rank)


def parse_hosts(selection: str | int | Iterable[int], count: int, noun: str = "host") -> tuple[int, ...]:
    """Reads `0,2-3`, a number or several numbers, and checks them against a slice of `count` hosts."""
    spans: list[tuple[int, int]] = []
    if isinstance(selection, str):
        for part in selection.split(","):
            match = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*", part)
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise TpunbError(
                    f"Can't read {selection!r} as {noun}s. Write numbers and rising ranges, such as 0,2-3."
                )
            spans.append((int(match[1]), int(match[2] or match[1])))
    else:
        for number in selection if isinstance(selection, Iterable) else [selection]:
            if not hasattr(number, "__index__"):
                raise TpunbError(f"{number!r} is not a {noun}. Give whole numbers, such as [0, 2].")
            spans.append((int(number), int(number)))
    if not spans:
        raise TpunbError(f"No {noun}s were selected. Name at least one, or leave the selection out for all.")
    for end in (end for span in spans for end in span):
        if not 0 <= end < count:
            raise TpunbError(f"There is no {noun} {end}: this slice has {name_hosts(range(count), noun)}.")
    return tuple(sorted({number for first, last in spans for number in range(first, last + 1)}))


def device_places(info: SliceInfo) -> dict[int, Hashable]:
    """Where each device is, by its id: its slice, its machine's worker id, and its position on that machine."""
    places: dict[int, Hashable] = {}
    counts: Counter[tuple[int, int]] = Counter()
    for device in info.devices:
        machine = device.slice, info.hosts[device.rank].worker_id
        places[device.id] = (*machine, counts[machine])
        counts[machine] += 1
    return places
