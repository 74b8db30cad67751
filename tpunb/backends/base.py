"""The core of a backend: the little that tpunb needs from every framework."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from tpunb.arrays.reader import ArrayReader
from tpunb.backends import capabilities
from tpunb.backends.training import TrainingSupport
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Device, ProcessConfig
from tpunb.model.status import DeviceUsage

Capability = TypeVar("Capability")


@dataclass(frozen=True)
class Joined:
    """What a rank knows once its runtime has started."""

    rank: int
    framework: str  # its name and version
    devices: tuple[Device, ...]  # this rank's own
    stand_in: str = ""  # what is replaced, where the devices are CPUs


class Backend(abc.ABC):
    """A framework, as the rest of tpunb sees it. A subclass sets only those capabilities that its framework has."""

    name: str
    arrays: ArrayReader
    training: TrainingSupport
    scripts: capabilities.Scripts
    profiler: capabilities.Profiler
    copying: capabilities.Copying
    settings: capabilities.GlobalState

    randomness: capabilities.GlobalState | None = None
    launches: capabilities.Launches | None = None
    queue: capabilities.DeviceQueue | None = None
    donation: capabilities.Donation | None = None
    parking: capabilities.Parking | None = None
    printing: capabilities.ArrayPrinting | None = None
    lazy: capabilities.LazyTensors | None = None
    trace_cache: capabilities.TraceCache | None = None
    builder: capabilities.ArrayBuilder | None = None
    compiler: capabilities.Compiler | None = None
    planning: capabilities.Planning | None = None
    collectives: capabilities.Collectives | None = None
    gradients: capabilities.GradientGathering | None = None
    jobs: capabilities.RayTrainJobs | None = None

    @abc.abstractmethod
    def join(self, config: ProcessConfig) -> Joined:
        """Starts the framework's runtime. All ranks call this at once."""

    @abc.abstractmethod
    def is_framework(self, frame: FrameType) -> bool:
        """Whether the frame runs the framework's own code."""

    @abc.abstractmethod
    def memory(self) -> dict[int, tuple[int, int]]:
        """Each local device's bytes in use and its capacity. It is empty where the runtime doesn't measure them."""

    @abc.abstractmethod
    def usage(self) -> DeviceUsage:
        """The memory of the local devices. Any thread may call this."""

    def adds_up_arrays(self) -> bool:
        """Whether `usage` is the size of the live arrays, among which donated ones are missing during a launch."""
        return not self.memory()

    def duty_cycle(self) -> float | None:
        """How busy the local devices are, in percent. Asking may hold the GIL for a while, so runs don't sample it."""
        return None

    def advice_on(self, error: BaseException) -> str:
        """A line with the cause and the remedy, if the error is a usual one in code that was written for one host."""
        return ""

    def require(self, capability: Capability | None, feature: str, instead: str) -> Capability:
        """Returns `capability`. If this backend lacks it, raises an error that names the feature and what to do."""
        if capability is None:
            raise TpunbError(f"{feature} doesn't work with {self.name}, which this connection runs. {instead}")
        return capability

    def is_launching(self, frame: FrameType) -> bool:
        return self.launches is not None and self.launches.is_launching(frame)

    def holds_donated(self, value: Any) -> bool:
        return self.donation is not None and self.donation.holds_donated(value)
