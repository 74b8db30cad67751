"""The clocks by which steps are timed."""

from __future__ import annotations

import time
from typing import NamedTuple

from tpunb.runtime.context import Runtime


class Clocks(NamedTuple):
    """A reading of three clocks, in seconds. They stand still while the run is held for other requests."""

    wall: float
    waiting: float  # for other ranks
    compiling: float

    @classmethod
    def read(cls, runtime: Runtime) -> Clocks:
        compiling = runtime.backend.training.compile_seconds() - runtime.compiled_while_held
        return cls(time.perf_counter() - runtime.held_seconds, runtime.guard.waited, compiling)

    def since(self, earlier: Clocks) -> Clocks:
        return Clocks(self.wall - earlier.wall, self.waiting - earlier.waiting, self.compiling - earlier.compiling)
