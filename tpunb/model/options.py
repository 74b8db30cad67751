"""What a user asks for when connecting."""

from __future__ import annotations

from dataclasses import dataclass, field

from tpunb.model.generations import SliceType

GRACE_SECONDS = 30.0  # from a shutdown's SIGTERM to the end of a node, as on Compute Engine, Kubernetes and Slurm
START_SECONDS = 180.0  # how long any part of a start may go without progress


@dataclass(frozen=True)
class ConnectOptions:
    """Which slice to reserve, and how to start it."""

    generation: str | None = None
    type: SliceType | None = None
    topology: str | None = None
    slice: str | None = None
    backend: str = "jax"
    name: str | None = None
    idle: float = 3600.0
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    timeout: float | None = None
    pip: tuple[str, ...] = ()
    num_slices: int = 1
    per_chip: bool = False
    separate_disks: bool = False
    hbm: int | None = None  # the bytes of each simulated device, in place of its chip's
    chose_backend: bool = False  # otherwise a connection that is already there may have any
