"""Gives a training loop that a library owns the same step boundaries and reports as `tpunb.steps()`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from tpunb.runtime.context import require_runtime
from tpunb.runtime.metric_values import RESERVED
from tpunb.training.loop import steps


class Pacer:
    """Advances `tpunb.steps()` from a library's callbacks. There is no end unless `stop` is positive and finite."""

    def __init__(self, start: int, stop: float) -> None:
        self._stop = int(stop) if 0 < stop < math.inf else None
        self._steps: Any = steps(start, self._stop)
        self._step: int | None = next(self._steps, None)

    def reach(self, done: int) -> bool:
        """Meets the other ranks now that `done` steps are done. Returns False if the run was asked to stop."""
        while self._step is not None and self._step < done:
            self._step = next(self._steps, None)
        return self._step is not None or (self._stop is not None and done >= self._stop)

    def close(self) -> None:
        self._steps.close()


def report_numbers(values: Mapping[str, Any], step: int) -> None:
    """Reports the numbers and one-element tensors among `values`, if a run is being recorded."""
    recorder = require_runtime("report()").own_recorder
    if not recorder:
        return
    numbers = {name: value for name, value in values.items() if name not in RESERVED and _is_number(value)}
    if numbers:
        recorder.report(numbers | {"step": max(0, step)})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)
