"""Floats as the integers of their bits. A device treats subnormal numbers as zero in any arithmetic, but not these.

The *key* of a float is an integer in the same order: its bits without the sign, and negated if it is negative. An
integer is its own key.
"""

from __future__ import annotations

from typing import Any

import numpy as np


class Format:
    """The bits of float32 or of float64. `xp` is NumPy, or a module like it."""

    def __init__(self, xp: Any, width_in_bytes: int) -> None:
        self._xp, self.float, self.int = xp, np.dtype(f"f{width_in_bytes}"), np.dtype(f"i{width_in_bytes}")
        self._digits, self._bias = np.finfo(self.float).nmant, np.finfo(self.float).maxexp - 1
        self.infinity = (2 * self._bias + 1) << self._digits  # its key. That of a NaN is further from zero.

    def keys(self, values: Any) -> Any:
        if values.dtype.kind != "f":
            return values
        bits = values.view(self.int)
        return self._xp.where(bits < 0, np.iinfo(self.int).min - bits, bits)

    def values(self, keys: Any) -> Any:
        return self._xp.where(keys < 0, np.iinfo(self.int).min - keys, keys).view(self.float)

    def exponent(self, keys: Any) -> Any:
        """The power of two that each value's magnitude is below."""
        return self._xp.maximum(abs(keys) >> self._digits, 1) - (self._bias - 1)

    def scaled(self, keys: Any, exponent: Any) -> Any:
        """Finite values divided by `2 ** exponent`, which they are below. Only what is far below that is lost."""
        xp, sizes = self._xp, abs(keys)
        field = xp.maximum(sizes >> self._digits, 1)
        digits = sizes - ((field - 1) << self._digits)
        unit = (xp.maximum(field - (exponent + self._digits), 0) << self._digits).view(self.float)
        return xp.where(keys < 0, -digits, digits).astype(self.float) * unit

    def magnitudes(self, numbers: Any) -> Any:
        """What `np.abs` gives for complex numbers."""
        xp, real, imaginary = self._xp, abs(self.keys(numbers.real)), abs(self.keys(numbers.imag))
        larger = xp.maximum(real, imaginary)
        exponent = self.exponent(larger)
        length = xp.sqrt(self.scaled(real, exponent) ** 2 + self.scaled(imaginary, exponent) ** 2)
        normal = xp.minimum(length.view(self.int) + (exponent << self._digits), self.infinity)
        keys = xp.where(length < 0.5, xp.round(length * 2.0 ** (self._digits + 1)).astype(self.int), normal)
        keys = xp.where(larger < self.infinity, keys, larger)
        return xp.where((real == self.infinity) | (imaginary == self.infinity), self.infinity, keys).view(self.float)
