"""Groups ranks that have something in common, so that a message can name it once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)


def group_by_value(values: Mapping[int, Value]) -> dict[Value, list[int]]:
    """The ranks that gave each value, in the order of their lowest rank."""
    groups: dict[Value, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(values[rank], []).append(rank)
    return groups
