"""The text of an array of which only the printed elements are at hand. NumPy, with all of it, says what is right."""

import sys

import ml_dtypes
import numpy as np
import pytest

from tpunb.arrays.printing import MOST_PRINTED, format_selection, join, printed_positions
from tpunb.arrays.values import intersect


def select_from_halves(values, halves=(0, 1)):
    wanted, middle, pieces = printed_positions(values.shape), len(values) // 2, []
    for half in halves:
        index = (slice(middle, None) if half else slice(middle), *[slice(None)] * (values.ndim - 1))
        if overlap := intersect(wanted, index, values.shape):
            pieces.append((overlap[0], values[index][overlap[1]]))
    return join(pieces, wanted, values.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, bool, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_the_text_is_numpys_for_any_shape_and_options(dtype):
    random = np.random.default_rng(0)
    for _ in range(60):
        shape = random.integers(1, 14, random.integers(1, 4))
        values = (
            (random.normal(size=shape) * 10.0 ** random.integers(-1, 3))
            .clip(-7, 7 if dtype is ml_dtypes.int4 else 99)
            .astype(dtype)
        )
        with np.printoptions(threshold=random.choice([0, 20, 1000]), edgeitems=random.integers(1, 5), precision=3):
            assert format_selection(select_from_halves(values), values.shape) == str(values)


def test_missing_elements_are_marked_and_not_made_up():
    values = np.arange(1, 2001)
    assert format_selection(select_from_halves(values, [1]), values.shape) == "[? ? ? ... 1998 1999 2000]"


def test_a_huge_array_is_abbreviated_whatever_the_threshold():
    with np.printoptions(threshold=sys.maxsize):
        assert [len(positions) for positions in printed_positions((MOST_PRINTED, 4))] == [6, 4]
