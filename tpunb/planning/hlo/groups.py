"""Which partitions a collective joins, however HLO spells it. Unreadable text raises ValueError."""

from __future__ import annotations

import functools
import math
import re

import numpy as np

from tpunb.planning.hlo.text import Instruction

Groups = tuple[tuple[int, ...], ...]
_IOTA = r"\[([0-9,]+)\](?:T\(([0-9,]+)\))?"
_SPELLINGS = rf"\{{[0-9,{{}} ]*\}}|\[[0-9,]+\]<={_IOTA}|mesh\[[^\]]*\](?:, device_ids=\S+)? \{{[^}}]*\}}"
_REDUCING = ("all-reduce", "all-gather", "reduce-scatter")


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", text)]


def _iota(text: str, count: int) -> np.ndarray:
    match = re.search(_IOTA, text)
    if not match or math.prod(dims := _numbers(match[1])) > count:
        raise ValueError(text)
    return np.arange(math.prod(dims)).reshape(dims).transpose(_numbers(match[2] or "") or range(len(dims)))


def device_order(text: str, count: int) -> np.ndarray:
    """From a list, or from the dimensions and the transposition of a counting."""
    return _iota(text, count) if "[" in text else np.array(_numbers(text) or range(count))


def _along_mesh(text: str, count: int) -> np.ndarray:
    head, _, chosen = text.rpartition(" {")
    sizes = {name: int(size) for name, size in re.findall(r"'?([\w.]+)'?=([0-9]+)", head.partition("]")[0])}
    if math.prod(sizes.values()) > count:
        raise ValueError(text)
    ids = device_order(head.partition("device_ids=")[2], math.prod(sizes.values()))
    # A part of an axis is written 'x':(size of what is major to it)own size.
    parts = [
        (name, int(before or 1), int(before or 1) * int(size or sizes.get(name, 0)))
        for name, before, size in re.findall(r"'?([\w.]+)'?(?::\(([0-9]+)\)([0-9]+))?", chosen)
    ]
    if any(name not in sizes or not 0 < start <= stop for name, start, stop in parts):
        raise ValueError(text)
    pieces = []
    for axis, size in sizes.items():
        cuts = sorted({1, size, *(cut for name, *span in parts if name == axis for cut in span)})
        pieces += [(axis, start, stop) for start, stop in zip(cuts, cuts[1:])]
    inner = [pieces.index(p) for name, a, b in parts for p in pieces if p[0] == name and a <= p[1] and p[2] <= b]
    grid = ids.reshape([stop // max(1, start) for _, start, stop in pieces])
    size = math.prod(grid.shape[dim] for dim in inner)
    return grid.transpose([dim for dim in range(len(pieces)) if dim not in inner] + inner).reshape(-1, size)


@functools.lru_cache(maxsize=256)
def parse_groups(text: str, count: int) -> Groups:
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
    """A permutation's groups are its (source, target) pairs."""
    if pairs := instruction.attribute("source_target_pairs", _SPELLINGS):
        return parse_groups(pairs, count)
    if not (text := instruction.attribute("replica_groups", _SPELLINGS)):
        raise ValueError("it names no groups")
    groups = parse_groups(text, count)
    # Without global ids, these number replicas, and each takes in all its partitions.
    by_replica = instruction.attribute("channel_id") and not instruction.attribute("use_global_device_ids")
    if by_replica and instruction.opcode.startswith(_REDUCING) and groups == ((0,),):
        return (tuple(range(count)),)
    return groups
