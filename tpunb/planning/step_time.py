"""Says how long a step will probably take. `benchmarks/step_times.py` fits the constants to published runs."""

from __future__ import annotations

from typing import NamedTuple

from tpunb.model.generations import Generation
from tpunb.planning.records import Work

_SPREAD = 0.2


class Efficiency(NamedTuple):
    """The shares of a chip's published speeds that a step reaches."""

    products: float
    kernels: float
    memory: float = 0.8  # measured on a v6e, for copies and for elementwise passes


_BY_MATRIX_UNIT = {128: Efficiency(0.87, 0.32), 256: Efficiency(0.69, 0.32)}


def efficiency_of(generation: Generation) -> Efficiency:
    return _BY_MATRIX_UNIT[generation.matrix_unit]


def parts(work: Work, efficiency: Efficiency) -> dict[str, float]:
    """The likely seconds of each kind of work, by its name."""
    return {
        "matrix products": work.products / efficiency.products,
        "custom kernels": work.kernels / efficiency.kernels,
        "memory traffic": work.memory / efficiency.memory,
        "waiting for collectives": work.exposed,
    }


def likely_seconds(work: Work, efficiency: Efficiency, at_least: float = 0) -> tuple[float, float]:
    likely = max(at_least, sum(parts(work, efficiency).values()))
    return max(at_least, (1 - _SPREAD) * likely), (1 + _SPREAD) * (likely + work.exposed_if_slow - work.exposed)
