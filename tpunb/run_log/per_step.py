"""Turns a row for each report of each rank into a row for each step."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from tpunb.run_log.media import read_medium, whole_histogram


def _combined(values: list[Any]) -> Any:
    if all(isinstance(value, int | float) for value in values):
        # A mean of equal values would round them. Unlike pandas' mean, this one doesn't hide a NaN.
        return values[0] if len(set(values)) == 1 else sum(value / len(values) for value in values)
    if isinstance(values[0], dict) and values[0].get("is_part") and (bins := whole_histogram(map(read_medium, values))):
        return {"histogram": dataclasses.asdict(bins) | {"counts": list(bins.counts)}, "is_part": False}
    return values[0]


def per_step(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """`rows` must be sorted by step. Numbers are averaged, and of anything else the first is taken."""
    merged = []
    for step, group in itertools.groupby(rows, key=lambda row: row["step"]):
        columns: dict[str, list[Any]] = {}
        for row in group:
            for name, value in row.items():
                if value is not None and name not in ("step", "host", "rank"):
                    columns.setdefault(name, []).append(value)
        merged.append({"step": step} | {name: _combined(values) for name, values in columns.items()})
    return merged
