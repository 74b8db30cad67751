"""The FLOPs of a matrix product. XLA's own total counts a loop's body once, so it can't be used."""

from __future__ import annotations

import functools
import math
import re

import numpy as np

from tpunb.planning.hlo.text import Computation, Instruction, arrays


def flops_of(computation: Computation, instruction: Instruction) -> int:
    """Of a dot or a convolution. Raises ValueError or LookupError if it can't be read."""
    shapes = (computation.instructions[name].shape for name in instruction.operands[:2])
    left, right, result = (arrays(shape)[0][1] for shape in (*shapes, instruction.shape))
    if instruction.opcode == "dot":
        return 2 * math.prod(result) * math.prod(left[dim] for dim in instruction.numbers("lhs_contracting_dims"))
    # The TPU's compiler writes every product as a convolution, often with a window that mostly covers padding.
    labels = re.split("_|->", instruction.attribute("dim_labels") or "")
    source, kernel, output = (dict(zip(names, dims)) for names, dims in zip(labels, (left, right, result)))
    window = dict(re.findall(r"(\w+)=([\dx_-]+)", instruction.attribute("window", r"\{[^}]*\}") or ""))
    products = output["b"] * output["f"] * kernel["i"]
    for dim in range(len(result) - 2):
        stride, pad, spread, dilation = (
            int(window[name].split("x")[dim].partition("_")[0]) if name in window else int(name != "pad")
            for name in ("stride", "pad", "lhs_dilate", "rhs_dilate")
        )
        products *= _overlaps(source[str(dim)], kernel[str(dim)], output[str(dim)], stride, pad, spread, dilation)
    return 2 * products


@functools.lru_cache(maxsize=1024)
def _overlaps(source: int, kernel: int, output: int, stride: int, pad: int, spread: int, dilation: int) -> int:
    """How many pairs of a window's position and one of its elements meet a real element."""
    starts, total = np.arange(output) * stride - pad, 0
    for offset in range(kernel):
        at = starts + offset * dilation
        total += int(((at >= 0) & (at % spread == 0) & (at // spread < source)).sum())
    return total
