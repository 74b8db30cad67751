"""Reads which partitions a collective joins, in any of HLO's notations. Unreadable text raises ValueError."""

from __future__ import annotations

import functools
import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from tpunb.planning.hlo.text import Instruction

Groups = tuple[tuple[int, ...], ...]
_IOTA = r"\[([0-9,]+)\](?:T\(([0-9,]+)\))?"
_SPELLINGS = rf"\{{[0-9,{{}} ]*\}}|\[[0-9,]+\]<={_IOTA}|mesh\[[^\]]*\](?:, device_ids=\S+)? \{{[^}}]*\}}"
_REDUCING = ("all-reduce", "all-gather", "reduce-scatter")


class _SubAxis(NamedTuple):
    """A part of a mesh axis.

    `start` is the product of the sizes of the parts that are major to this part. `stop` is `start` times this part's
    own size. So a whole axis has a `start` of 1, and its size as `stop`.
    """

    name: str
    start: int
    stop: int


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", text)]


def _iota(text: str, count: int) -> np.ndarray:
    """Reads HLO's "iota" notation. `[2,4]T(1,0)` means the ids 0 to 7, reshaped to 2x4 and then transposed."""
    match = re.search(_IOTA, text)
    if not match:
        raise ValueError(text)
    dims = _numbers(match[1])
    if math.prod(dims) > count:
        raise ValueError(text)
    order = _numbers(match[2] or "") or range(len(dims))
    return np.arange(math.prod(dims)).reshape(dims).transpose(order)


def device_order(text: str, count: int) -> np.ndarray:
    """Reads device ids from a list or from iota notation. Text without ids means 0 to `count` - 1."""
    return _iota(text, count) if "[" in text else np.array(_numbers(text) or range(count))


def _along_mesh(text: str, count: int) -> np.ndarray:
    """Reads groups that are written as a mesh and some of its axes, such as `mesh['x'=2,'y'=4] {'y'}`.

    The result has a row per group.
    """
    head, _, chosen = text.rpartition(" {")
    sizes = {name: int(size) for name, size in re.findall(r"'?([\w.]+)'?=([0-9]+)", head.partition("]")[0])}
    if math.prod(sizes.values()) > count:
        raise ValueError(text)
    ids = device_order(head.partition("device_ids=")[2], math.prod(sizes.values()))
    # A part of an axis is written 'x':(m)n. n is its size, and m is the size of the parts that are major to it.
    parts = []
    for name, major_size, own_size in re.findall(r"'?([\w.]+)'?(?::\(([0-9]+)\)([0-9]+))?", chosen):
        start = int(major_size or 1)
        parts.append(_SubAxis(name, start, start * int(own_size or sizes.get(name, 0))))
    if any(part.name not in sizes or not 0 < part.start <= part.stop for part in parts):
        raise ValueError(text)

    # Cut each axis where a chosen part starts or stops. Each piece becomes a dimension of the grid of ids.
    pieces = []
    for axis, size in sizes.items():
        cuts = {1, size}
        for part in parts:
            if part.name == axis:
                cuts |= {part.start, part.stop}
        pieces += [_SubAxis(axis, start, stop) for start, stop in itertools.pairwise(sorted(cuts))]
    grid = ids.reshape([piece.stop // max(1, piece.start) for piece in pieces])

    # The members of a group differ only along the dimensions that are inside the chosen parts.
    inner = []
    for part in parts:
        for dim, piece in enumerate(pieces):
            if piece.name == part.name and part.start <= piece.start and piece.stop <= part.stop:
                inner.append(dim)
    outer = [dim for dim in range(len(pieces)) if dim not in inner]
    group_size = math.prod(grid.shape[dim] for dim in inner)
    return grid.transpose(outer + inner).reshape(-1, group_size)


@functools.lru_cache(maxsize=256)
def parse_groups(text: str, count: int) -> Groups:
    """Reads groups that are written as lists, in iota notation, or as axes of a mesh.

    `count` is the number of partitions in the program.
    """
    if text.startswith("{"):
        groups = [_numbers(group) for group in re.findall(r"\{([0-9, ]+)\}", text)] or [list(range(count))]
    elif text.startswith("["):
        shape, _, order = text.partition("<=")
        groups = _iota(order, count).reshape(_numbers(shape)).reshape(_numbers(shape)[0], -1).tolist()
    else:
        groups = _along_mesh(text, count).tolist()
    if not groups or not all(group and max(group) < count for group in groups):
        raise ValueError(text)
    return tuple(map(tuple, groups))


def groups_of(instruction: Instruction, count: int) -> Groups:
    """Returns the groups of partitions that a collective joins. For a permutation, these are (source, target) pairs."""
    if pairs := instruction.attribute("source_target_pairs", _SPELLINGS):
        return parse_groups(pairs, count)
    text = instruction.attribute("replica_groups", _SPELLINGS)
    if not text:
        raise ValueError("it names no groups")
    groups = parse_groups(text, count)
    # Without global ids, the numbers stand for replicas, and a replica includes all of its partitions.
    by_replica = instruction.attribute("channel_id") and not instruction.attribute("use_global_device_ids")
    if by_replica and instruction.opcode.startswith(_REDUCING) and groups == ((0,),):
        return (tuple(range(count)),)
    return groups
