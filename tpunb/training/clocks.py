"""The clocks by which steps are timed."""

from __future__ import annotations

import time
from typing import NamedTuple

from tpunb.runtime.context import Runtime
from tpunb.runtime.recorder import Timing
from tpunb.runtime.timing.device_clock import Moment


class Clocks(NamedTuple):
    """A reading of four clocks, in seconds. They stand still while the run is held for other requests."""

    wall: float  # the host's own, which runs ahead of the devices
    waiting: float  # for other ranks
    compiling: float
    devices: Moment | None  # only a run has this one

    @classmethod
    def read(cls, runtime: Runtime, is_recorded: bool = True, counts_queue: bool = True) -> Clocks:
        compiling = runtime.backend.training.compile_seconds() - runtime.compiled_while_held
        devices = runtime.recorder.clock.read(counts_queue) if is_recorded and runtime.recorder else None
        return cls(time.perf_counter() - runtime.held_seconds, runtime.guard.waited, compiling, devices)

    def since(self, earlier: Clocks) -> Timing:
        assert earlier.devices and self.devices
        return Timing(earlier.devices, self.devices, self.waiting - earlier.waiting, self.compiling - earlier.compiling)
