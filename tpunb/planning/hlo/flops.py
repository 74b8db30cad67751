"""Counts the FLOPs of matrix products. XLA's own total can't be used, because it counts a loop's body once."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from typing import NamedTuple

import numpy as np

from tpunb.planning.hlo import flow
from tpunb.planning.hlo.text import Computation, Instruction, Module, arrays

PRODUCTS = ("dot", "convolution", "ragged-dot")
_ROWS_AT_A_TIME = 8
_NARROW = re.compile(r"[suf][48][e\[]")


class Cost(NamedTuple):
    flops: int
    nbytes: int


def declared_cost(instruction: Instruction) -> Cost | None:
    """Returns what a custom kernel says of itself, as with the `cost_estimate` of Pallas."""
    declared = instruction.call_target and re.search(r"cost_estimate[^{]{0,9}\{([^}]*)\}", instruction.attributes)
    if not declared:
        return None
    figures = dict(re.findall(r"([a-z_]+)\W+([0-9]+)", declared[1]))
    return Cost(int(figures.get("flops", 0)), int(figures.get("bytes_accessed", 0)))


def padded_flops(computation: Computation, instruction: Instruction, unit: int) -> int:
    """Returns the FLOPs of a product whose sides are filled up to the size of the chip's matrix unit."""
    flops = flops_of(computation, instruction)
    if instruction.opcode != "dot" or not flops:
        return flops
    left, right = (_dimensions(computation.instructions[name].shape) for name in instruction.operands)
    batch, inner = (
        math.prod(left[d] for d in instruction.numbers(f"lhs_{what}_dims")) for what in ("batch", "contracting")
    )
    rows, columns = (math.prod(side) // (batch * inner) for side in (left, right))

    def fill(size: int, step: int) -> int:
        return -(-size // step) * step

    area = min(fill(one, unit) * fill(other, _ROWS_AT_A_TIME) for one, other in ((rows, columns), (columns, rows)))
    return 2 * batch * fill(inner, unit) * area


def model_flops(whole: Module, devices: int) -> int:
    """Returns the FLOPs of a program that is not yet split between the devices, without what it computes again."""
    found = []
    for scope, instruction in flow.walk(whole):
        declared = declared_cost(instruction)
        if not (declared or instruction.opcode in PRODUCTS):
            continue
        if not any("rematted_computation" in one.attributes for one in (instruction, *scope.callers())):
            with contextlib.suppress(ValueError, LookupError):  # the plan lists it as unread
                flops = declared.flops if declared else flops_of(scope.computation, instruction)
                found.append((scope, flops * (scope.count or 1) * _copies(instruction, devices)))
    return flow.heaviest_path(found)


def has_narrow_products(module: Module) -> bool:
    """Whether a product multiplies numbers of 8 bits or fewer with each other."""
    return any(
        instruction.opcode in PRODUCTS
        and all(_NARROW.match(scope.computation.instructions[name].shape) for name in instruction.operands[:2])
        for scope, instruction in flow.walk(module)
    )


def _copies(instruction: Instruction, devices: int) -> int:
    """Inside `shard_map`, shapes are those of one part. This returns the number of parts."""
    if re.search(r"sharding=\{+(mesh\[.*?, )?manual\}", instruction.attributes):
        return devices
    if named := re.search(r"mesh\[([^]]*)\].*?manual=\{([^}]*)\}", instruction.attributes):  # as from JAX 0.12.2
        return math.prod(int(size) for axis, size in re.findall(r"('.*?')=([0-9]+)", named[1]) if axis in named[2])
    tiles = re.search(r"devices=\[([0-9,]+)\].*?last_tile_dims=\{([^}]*)\}", instruction.attributes)
    if tiles and "manual" in (kinds := tiles[2].split(", ")):
        return int(tiles[1].split(",")[kinds.index("manual") - len(kinds)])
    return 1


def flops_of(computation: Computation, instruction: Instruction) -> int:
    """Returns the FLOPs of a dot or a convolution. Raises ValueError or LookupError if it can't be read."""
    shapes = [computation.instructions[name].shape for name in instruction.operands[:2]]
    left, right, result = (_dimensions(shape) for shape in (*shapes, instruction.shape))
    if instruction.opcode == "dot":
        return 2 * math.prod(result) * math.prod(left[dim] for dim in instruction.numbers("lhs_contracting_dims"))
    if instruction.opcode == "ragged-dot":  # each row of the left meets one of the matrices on the right
        shared = [dim for name in ("contracting", "batch", "group") for dim in instruction.numbers(f"rhs_{name}_dims")]
        return 2 * math.prod(left) * math.prod(size for dim, size in enumerate(right) if dim not in shared)
    # The TPU's compiler writes every product as a convolution, often with a window that mostly covers padding.
    labels = re.split("_|->", instruction.attribute("dim_labels") or "")
    source, kernel, output = (dict(zip(names, dims)) for names, dims in zip(labels, (left, right, result)))
    window = dict(re.findall(r"(\w+)=([\dx_-]+)", instruction.attribute("window", r"\{[^}]*\}") or ""))
    products = output["b"] * output["f"] * kernel["i"]
    for dim in range(len(result) - 2):
        stride = _window_value(window, "stride", dim, default=1)
        pad = _window_value(window, "pad", dim, default=0)
        spread = _window_value(window, "lhs_dilate", dim, default=1)
        dilation = _window_value(window, "rhs_dilate", dim, default=1)
        products *= _overlaps(source[str(dim)], kernel[str(dim)], output[str(dim)], stride, pad, spread, dilation)
    return 2 * products


def _dimensions(shape: str) -> tuple[int, ...]:
    """Returns the dimensions of the first array in a shape."""
    _, dims = arrays(shape)[0]
    return dims


def _window_value(window: dict[str, str], name: str, dim: int, default: int) -> int:
    """Reads one dimension of a setting such as `stride=2x2`. For `pad=1_2x1_2`, it reads the padding at the start."""
    if name not in window:
        return default
    return int(window[name].split("x")[dim].partition("_")[0])


@functools.lru_cache(maxsize=1024)
def _overlaps(source: int, kernel: int, output: int, stride: int, pad: int, spread: int, dilation: int) -> int:
    """Counts the products along one dimension of a convolution that use a real input, and not padding or a gap."""
    starts, total = np.arange(output) * stride - pad, 0
    for offset in range(kernel):
        at = starts + offset * dilation
        total += int(((at >= 0) & (at % spread == 0) & (at // spread < source)).sum())
    return total
