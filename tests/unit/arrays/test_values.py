"""Selections that are put together from shards, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.strategies import sharded
from tpunb.arrays import values


def first_replicas(array):
    return {str(index): index for index in array.sharding.devices_indices_map(array.shape).values()}.values()


@settings(max_examples=400)
@given(sharded(), st.data())
def test_a_selection_from_shards_is_numpys(array, data):
    whole = np.arange(math.prod(array.shape)).reshape(array.shape)
    keys = [arrays.basic_indices(array.shape, allow_newaxis=True)]
    if array.shape and all(array.shape):
        keys += [arrays.integer_array_indices(array.shape), arrays.arrays(bool, array.shape[:2])]
        keys += [st.tuples(st.just(...), st.lists(st.integers(-array.shape[-1], array.shape[-1] - 1), max_size=3))]
    key = data.draw(st.one_of(keys))
    wanted, finish = values.plan_selection(key, array.shape)
    fetched = np.full(tuple(map(len, wanted)), -1)
    for index in first_replicas(array):
        if overlap := values.intersect(wanted, index, array.shape):
            fetched[overlap[0]] = whole[index][overlap[1]]
    np.testing.assert_array_equal(fetched[finish], whole[key], strict=True)


def test_a_bad_index_is_numpys_error():
    with pytest.raises(IndexError, match="index 8 is out of bounds for axis 1"):
        values.plan_selection((0, [1, 8]), (8, 8))
