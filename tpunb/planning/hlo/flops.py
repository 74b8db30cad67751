"""Counts the FLOPs of matrix products. XLA's own total can't be used, because it counts a loop's body once."""

from __future__ import annotations

import functools
import math
import re

import numpy as np

from tpunb.planning.hlo.text import Computation, Instruction, arrays


def flops_of(computation: Computation, instruction: Instruction) -> int:
    """Returns the FLOPs of a dot or a convolution. Raises ValueError or LookupError if it can't be read."""
    shapes = [computation.instructions[name].shape for name in instruction.operands[:2]]
    left, right, result = (_dimensions(shape) for shape in (*shapes, instruction.shape))
    if instruction.opcode == "dot":
        return 2 * math.prod(result) * math.prod(left[dim] for dim in instruction.numbers("lhs_contracting_dims"))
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
