"""What tpunb knows about a trace that it has taken, beyond what the framework records. It is saved with the trace."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpunb.model.stacks import Place

VERSION = 2


class Unreadable(Exception):
    """A file is whole, but of no use to this tpunb. The message gives the cause and the remedy."""


class Activity(NamedTuple):
    """What the loop's thread did for a while. Times are those of the host's wall clock, in nanoseconds."""

    doing: str  # the name of a member of `Doing`
    start_ns: int
    end_ns: int
    place: Place | None


class StepNote(NamedTuple):
    number: int
    end_ns: int  # when Python had finished with it, which may be long before the devices had
    has_compiled: bool


class Compilation(NamedTuple):
    function: str
    start_ns: int
    end_ns: int
    cause: str = ""  # why an earlier compilation would not do. It is empty for a first one, and where it is unknown
    place: Place | None = None  # of the call

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


class Estimate(NamedTuple):
    """What `%tpu_comms` says of a collective."""

    axes: tuple[str, ...]
    nbytes: int
    seconds: float | None


@dataclass
class Notes:
    host: int
    rank: int
    slice_type: str
    start_ns: int = 0
    end_ns: int = 0
    steps: list[StepNote] = field(default_factory=list)  # of a run. The first only fills the devices' queues
    samples: list[Activity] = field(default_factory=list)
    reads: list[Activity] | None = None  # None if the framework doesn't tell of them
    compilations: list[Compilation] | None = None
    prefetching: list[Place] = field(default_factory=list)  # the places of samples that waited for `shard_batches`
    # By the name of a program, a number for each launch, which is the same for launches from the same place:
    sites: dict[str, list[int]] = field(default_factory=dict)
    # By the key of an operation:
    sources: dict[str, Place] = field(default_factory=dict)
    estimates: dict[str, Estimate] = field(default_factory=dict)

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **vars(self)}, default=dataclasses.astuple).encode()

    @classmethod
    def decode(cls, data: bytes) -> Notes:
        fields = json.loads(data)
        if (version := fields.pop("version")) > VERSION:
            raise Unreadable(f"a newer tpunb saved it, in version {version} of the format. Upgrade tpunb.")

        def with_places(kind: Any, rows: list[list] | None) -> Any:
            return rows and [kind(*values, place and Place(*place)) for *values, place in rows]

        notes = cls(**fields)
        notes.steps = [StepNote(*row) for row in fields["steps"]]
        notes.samples, notes.reads = with_places(Activity, fields["samples"]), with_places(Activity, fields["reads"])
        notes.compilations = with_places(Compilation, fields["compilations"])
        notes.prefetching = [Place(*row) for row in fields.get("prefetching", ())]
        notes.sources = {key: Place(*row) for key, row in fields["sources"].items()}
        notes.estimates = {key: Estimate(tuple(axes), *rest) for key, (axes, *rest) in fields["estimates"].items()}
        return notes
