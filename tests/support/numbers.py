"""Arrays of every type that are hard to summarise, and NumPy's answers for them."""

import ml_dtypes
import numpy as np
import pytest

from tpunb.arrays import statistics
from tpunb.arrays.reducing.stacks import each_whole

DTYPES = [
    np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("bool", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
        *("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu", "bfloat16"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
]
KINDS = ["any bits", "normal", "huge", "tiny", "nearly constant", "an outlier"]


def hard_values(rng, dtype, shape, kind):
    if dtype.kind == "c":
        values = np.empty(shape, dtype)
        values.real, values.imag = (hard_values(rng, values.real.dtype, shape, kind) for _ in range(2))
        return values
    if dtype.kind == "b":
        return rng.random(shape) < rng.choice([0, 0.01, 0.5])
    with np.errstate(all="ignore"):
        return (_floats if "float" in dtype.name else _integers)(rng, dtype, shape, kind).astype(dtype)


def _integers(rng, dtype, shape, kind):
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    ends = {"any bits": (low, high), "huge": (high // 2, high), "nearly constant": (high - 2, high)}
    values = rng.integers(*ends.get(kind, (max(low, -3), 3)), shape, "i8" if low else "u8", endpoint=True)
    if kind == "an outlier":
        values.flat[rng.integers(values.size)] = low or high
    return values


def _floats(rng, dtype, shape, kind):
    info = ml_dtypes.finfo(dtype)
    if kind == "any bits":
        return rng.integers(2**info.bits, size=shape, dtype=f"u{dtype.itemsize}").view(dtype)
    values = {
        "huge": lambda: rng.choice([-1, 1, 1, 0.5, 1e-30], shape) * float(info.max),
        "tiny": lambda: (
            rng.integers(-3, 4, shape) * float(info.smallest_subnormal) * 2.0 ** rng.integers(info.nmant + 1)
        ),
        "nearly constant": lambda: 1.5 + (rng.random(shape) < 0.01) * float(info.eps),
    }.get(kind, lambda: rng.normal(size=shape))()
    if kind == "an outlier":
        values.flat[rng.integers(values.size)] = -min(1e9, float(info.max))
    values.flat[rng.integers(values.size, size=10)] = rng.choice([np.nan, np.inf, -np.inf, values.flat[0]], 10)
    return values


def as_real(values):
    """Integers stay exact."""
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c" or "float" in values.dtype.name:
            return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
    return values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)


def check_statistics(stack, values, precision):
    """`precision` is that of the stack's arithmetic. A complex number's magnitude has only that of its own type."""
    real, measured = as_real(values), statistics.Measurement(stack, each_whole(stack))
    (stats,), finite = measured.stats, real[np.isfinite(real)]
    kinds = {"NaN": np.isnan(real), "+Inf": real == np.inf, "-Inf": real == -np.inf}
    assert (stats.finite, stats.not_finite) == (finite.size, {kind: where.sum() for kind, where in kinds.items()})
    if not finite.size:
        assert np.isnan([stats.min, stats.max, stats.mean, stats.std]).all()
        return
    wide = finite.astype(np.longdouble)  # whose range is such that nothing overflows
    size, slack = float(abs(wide).max()), 1e-322
    if values.dtype.kind == "c":
        slack += 4 * float(np.finfo(values.dtype).eps) * size + float(np.finfo(values.dtype).smallest_subnormal)
        assert (stats.min, stats.max) == pytest.approx((finite.min(), finite.max()), rel=0, abs=slack)
    else:
        assert (stats.min, stats.max) == (finite.min().item(), finite.max().item())
        assert measured.place_of_largest(0) == tuple(np.argwhere(real == stats.largest)[0])
    assert stats.mean == pytest.approx(float(wide.mean()), rel=0, abs=1e-13 * size + slack)
    assert stats.std == pytest.approx(float(wide.std()), rel=precision, abs=1e-15 * size + slack)


def check_places(stack, values):
    real = as_real(values)
    kinds = {"NaN": np.isnan(real), "+Inf": real == np.inf, "-Inf": real == -np.inf}
    first = {kind: list(map(tuple, np.argwhere(where)[:3].tolist())) for kind, where in kinds.items() if where.any()}
    assert statistics.places_not_finite(stack) == [first] and statistics.holds_nan(stack) == ("NaN" in first)


def check_histogram(stack, values):
    real, bins = as_real(values), statistics.Bins.of(stack)
    edges = np.ldexp(np.arange(len(bins.counts) + 1, dtype=np.longdouble) + bins.first, bins.exponent)
    finite = real[np.isfinite(real)].astype(np.longdouble)
    assert sum(bins.counts) == finite.size and len(bins.counts) <= 98
    if finite.size and values.dtype.kind != "c":
        assert bins.counts == tuple(np.histogram(finite, edges)[0]) and bins.counts[0] and bins.counts[-1]
