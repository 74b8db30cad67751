"""`tpunb.steps()` for a loop that a library owns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from tpunb.run_log.recorder import RESERVED
from tpunb.runtime.context import require_runtime
from tpunb.training.loop import steps


class Pacer:
    def __init__(self, start: int, stop: float) -> None:
        self._stop = int(stop) if 0 < stop < math.inf else None
        self._steps: Any = steps(start, self._stop)
        self._step: int | None = next(self._steps, None)

    def reach(self, done: int) -> bool:
        """Meets the other ranks once that many steps are done. Returns False if the run was asked to stop."""
        while self._step is not None and self._step < done:
            self._step = next(self._steps, None)
        return self._step is not None or (self._stop is not None and done >= self._stop)

    def close(self) -> None:
        self._steps.close()


def report_numbers(values: Mapping[str, Any], step: int) -> None:
    if recorder := require_runtime("report()").own_recorder:
        numbers = {
            name: value
            for name, value in values.items()
            if name not in RESERVED
            and (isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1))
        }
        if numbers:
            recorder.report(numbers | {"step": max(0, step)})
