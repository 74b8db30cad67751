"""Windows on an array that are put together from its shards, against NumPy on the whole array."""

import math
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.strategies import sharded
from tpunb.arrays import cells, windows
from tpunb.arrays.layout import bounds
from tpunb.arrays.reducing import stacks
from tpunb.arrays.reducing.stacks import HostStack
from tpunb.arrays.windows import Window
from tpunb.model.errors import TpunbError


def numpys_cell(whole, window, row, column):
    spans = list(window.spans)
    for dim, step, position in zip(window.plane, window.steps, (row, column)):
        if dim is not None:
            start = window.spans[dim][0] + position * step
            spans[dim] = start, min(start + step, window.spans[dim][1])
    values = whole[tuple(slice(*span) for span in spans)]
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.array([np.nan])
    return (
        finite.mean(),
        finite.min(),
        finite.max(),
        np.isnan(values).sum(),
        (values == np.inf).sum(),
        (values == -np.inf).sum(),
    )


@settings(max_examples=200)
@given(sharded().filter(lambda array: array.shape and all(array.shape)), st.data())
def test_any_window_in_any_plane_is_numpys(array, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    whole = rng.normal(size=array.shape)
    whole.flat[rng.integers(whole.size, size=3)] = data.draw(st.sampled_from([[1, 2, 3], [np.nan, np.inf, -np.inf]]))
    starts = [data.draw(st.integers(0, size - 1)) for size in array.shape]
    spans = tuple((start, data.draw(st.integers(start + 1, size))) for start, size in zip(starts, array.shape))
    plane = (None, 0) if whole.ndim == 1 else tuple(data.draw(st.permutations(range(whole.ndim)))[:2])
    window = Window(spans, plane, data.draw(st.sampled_from([(1, 1), (2, 3), (80, 128)])))
    shards = {bounds(index, array.shape) for index in array.sharding.devices_indices_map(array.shape).values()}
    parts = filter(None, (windows.overlap(shard, spans) for shard in shards))
    with (
        mock.patch.object(stacks, "_VALUES_AT_ONCE", data.draw(st.sampled_from([23, 2**20]))),
        warnings.catch_warnings(action="error"),
    ):
        patches = [
            cells.patch(window, part, HostStack(whole[windows.within(part, windows.whole(whole.shape))][None]))
            for part in parts
        ]
        found = cells.join(window, [cells.merge(patches)])
    assert found.mean.shape == window.grid_shape
    for cell in np.ndindex(window.grid_shape):
        got = [grid[cell] for grid in (found.mean, found.min, found.max, found.nan, found.plus_inf, found.minus_inf)]
        np.testing.assert_allclose(got, numpys_cell(whole, window, *cell), atol=1e-12)


def test_a_thumbnail_has_the_means_of_an_array_folded_into_rows():
    values = np.random.default_rng(0).normal(size=(4, 32, 48))
    expected = values.reshape(16, 8, 16, 3).mean((1, 3))
    np.testing.assert_allclose(cells.thumbnail(HostStack(values[None])).values, expected, atol=1e-12)


def test_an_outlier_keeps_its_size_and_its_sign():
    noise = np.random.default_rng(0).normal(size=(1000, 1000))
    noise[500, 7] = -60
    window = Window(windows.whole(noise.shape), (0, 1))
    found = cells.join(window, [cells.patch(window, window.spans, HostStack(noise[None]))])
    assert found.largest[500 // 13, 0] == -60 and abs(found.mean).max() < 1


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("3, 10:20", np.s_[3, 10:20]),
        (" [-1] ", np.s_[-1]),
        ("..., :5", np.s_[..., :5]),
        ("", np.s_[:]),
        (":, 90:200,", np.s_[:, 90:]),
    ],
)
def test_a_typed_index_selects_what_numpys_does(text, key):
    whole = np.arange(800).reshape(8, 100)
    spans = windows.parse_spans(text, whole.shape)
    assert whole[tuple(slice(*span) for span in spans)].ravel().tolist() == whole[key].ravel().tolist()
    assert windows.parse_spans(windows.format_spans(spans, whole.shape), whole.shape) == spans
    assert windows.size_of(spans) == math.prod(whole[key].shape)


@pytest.mark.parametrize(
    ("text", "message"),
    [("8", "index 8 is outside dim 0"), ("1, 2, 3", "has 3 parts"), ("5:5", "selects nothing")]
    + [(text, "Can't read") for text in ("::2", "1.5", "exit()", "1] + _[2", "a", "3 4", "True", "{[1]}")],
)
def test_a_bad_index_says_why(text, message):
    with pytest.raises(TpunbError, match=message):
        windows.parse_spans(text, (8, 100))
