"""Combines the layouts that hosts report, and names and folds the leaves of a pytree."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpunb.arrays.layout import Layout, LayoutKind
from tpunb.model.errors import TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import format_ranges, name_ranks

Leaves = list[tuple[str, Layout]]  # the path and the layout of each array in a pytree
Numbers = tuple[str, ...]  # as they are written in a path
_NUMBER = re.compile(r"\d+")


def combine(by_rank: Mapping[int, Leaves], name: str) -> Leaves:
    """Combines the leaves that each rank reported into one layout per leaf.

    If each host has an array of its own for a leaf, those arrays become one PER_HOST layout. Raises TpunbError if the
    ranks differ in their paths, shapes or types. `name` is what the error calls the value.
    """
    first = by_rank[min(by_rank)]
    if all(leaves is first for leaves in by_rank.values()):
        return first
    unknown = {path for leaves in by_rank.values() for path, layout in leaves if layout.problem}
    kinds = group_by_value({rank: _signature(leaves, unknown) for rank, leaves in by_rank.items()})
    if len(kinds) > 1:
        (one, these), (other, those), *_ = kinds.items()
        a, b = _first_difference(one, other), _first_difference(other, one)
        raise TpunbError(
            f"{name} is not one value: it has {a} on {name_ranks(these)}, and {b} on {name_ranks(those)}. "
            "Look at one host's with %tpu_pull --host N."
        )
    combined = []
    for position, (path, layout) in enumerate(first):
        others = [leaves[position][1] for leaves in by_rank.values()]
        if problem := next((other for other in others if other.problem), None):
            layout = problem
        elif any(other.device_ids != layout.device_ids for other in others):
            placed = {device: index for other in others for device, index in other.indices().items()}
            layout = dataclasses.replace(
                layout, kind=LayoutKind.PER_HOST, mesh=None, spec=(), unreduced=(), placed=tuple(placed.items())
            )
        if any(other.deleted for other in others):
            layout = dataclasses.replace(layout, deleted=True)
        combined.append((path, layout))
    return combined


def _signature(leaves: Leaves, unknown: set[str]) -> tuple[tuple[str, str], ...]:
    """Returns the path and the type name of each leaf. All ranks must agree on these."""
    return tuple((path, "" if path in unknown else layout.type_name) for path, layout in leaves)


def _first_difference(signature: Sequence[tuple[str, str]], other: Sequence[tuple[str, str]]) -> str:
    """Names the first leaf in `signature` that is not in `other`."""
    for path, type_name in signature:
        if (path, type_name) not in other:
            return f"{path} {type_name}".strip()
    return "nothing"


@functools.lru_cache(maxsize=2**16)
def short_path(path: str) -> str:
    """Shortens a pytree path for display. For example, `['layers'][0].kernel.value` becomes `layers[0].kernel`."""
    path = path.removesuffix(".value") or path  # the attribute of a Flax variable, and not a key of that name
    return re.sub(r"\['([^\W\d]\w*)'\]", r".\1", path).removeprefix(".")


def full_name(root: str, path: str) -> str:
    """Names a leaf from its variable on, as in `params.layers[0].kernel`. A longer expression is left out."""
    short = short_path(path)
    if not short or not re.fullmatch(r"[\w.]+(\[[^]]*\]|\.\w+)*", root):
        return short or root
    return root + ("" if short.startswith("[") else ".") + short


def pattern(path: str) -> tuple[str, ...]:
    """What remains of a path without its numbers. The same array of each layer has the same pattern."""
    return tuple(_NUMBER.split(short_path(path)))


@dataclass(frozen=True)
class Row:
    """A row of a table. It stands for `count` leaves that differ only by the numbers in their paths."""

    path: str
    layout: Layout
    count: int
    members: tuple[str, ...] = ()  # the paths of those leaves


def fold(leaves: Leaves) -> list[Row]:
    """Puts leaves that differ only by the numbers in their paths into one row, such as `layers[0-11].kernel`."""
    groups: dict[tuple, tuple[Layout, dict[Numbers, str]]] = {}
    for path, layout in leaves:
        _, paths = groups.setdefault((pattern(path), layout.type_name, placement(layout)), (layout, {}))
        paths[tuple(_NUMBER.findall(short_path(path)))] = path
    rows = []
    for (pieces, *_), (layout, paths) in groups.items():
        for block in _blocks(list(paths)):
            name = "".join(piece + span for piece, span in zip(pieces, [*map(_name_numbers, block), ""]))
            members = tuple(paths[numbers] for numbers in itertools.product(*block))
            rows.append(Row(re.sub(r"\[\{([\d,-]+)\}\]", r"[\1]", name), layout, len(members), members))
    return rows


def placement(layout: Layout) -> tuple:
    """Is equal for arrays that lie on the devices in the same way."""
    return layout.spec_name, layout.device_ids, layout.deleted, layout.is_offloaded, layout.problem


def _blocks(members: list[Numbers]) -> list[tuple[Numbers, ...]]:
    """Splits tuples of numbers into blocks that have every combination of theirs, so that ranges name them exactly."""
    if not members[0]:
        return [()]
    rests: dict[str, list[Numbers]] = {}
    for first, *rest in members:
        rests.setdefault(first, []).append(tuple(rest))
    firsts: dict[tuple[Numbers, ...], list[str]] = {}
    for first, its_rests in rests.items():
        for block in _blocks(its_rests):
            firsts.setdefault(block, []).append(first)
    return [(tuple(numbers), *block) for block, numbers in firsts.items()]


def _name_numbers(numbers: Numbers) -> str:
    """Returns the number itself if there is only one, and otherwise their ranges, such as `{0-11}`."""
    return numbers[0] if len(numbers) == 1 else "{" + format_ranges(map(int, numbers)) + "}"


def bytes_by_device(rows: Sequence[Row]) -> dict[int, int]:
    """Returns the bytes that the rows' arrays take of each device's own memory."""
    by_devices: Counter[tuple[int, ...]] = Counter()
    for row in rows:
        by_devices[row.layout.device_ids] += row.count * row.layout.device_bytes
    totals: Counter[int] = Counter()
    for devices, size in by_devices.items():
        totals.update(dict.fromkeys(devices, size))
    return dict(totals)
