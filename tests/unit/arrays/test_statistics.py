"""Statistics and histograms that are added up over pieces, against NumPy."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpunb.arrays import statistics
from tpunb.arrays.statistics import Bins
from tpunb.arrays.summaries import Stats


@given(st.integers(0, 1000), st.sampled_from([5, 2**20]))
def test_statistics_and_first_indices_are_numpys(seed, chunk):
    rng = np.random.default_rng(seed)
    stack = rng.normal(1e6, 1, (3, 6, 7))
    stack.flat[rng.integers(stack.size, size=12)] = rng.choice([np.nan, np.inf, -np.inf], 12)
    with mock.patch.object(statistics, "CHUNK", chunk):
        each = statistics.statistics_of_each(stack)
        places = statistics.find_places(stack[1], ((10, 16), (20, 27)), each[1], with_largest=True)
    total, finite = Stats.total(each), stack[np.isfinite(stack)]
    assert (total.min, total.max, total.mean, total.std) == pytest.approx(
        (finite.min(), finite.max(), finite.mean(), finite.std()), rel=1e-8
    )
    kinds = {"NaN": np.isnan(stack), "+Inf": stack == np.inf, "-Inf": stack == -np.inf}
    assert total.not_finite == {kind: where.sum() for kind, where in kinds.items()}
    kinds["largest"] = stack == stack[1][np.isfinite(stack[1])].max()
    expected = {
        kind: [tuple(index) for index in (np.argwhere(where[1])[:3] + (10, 20)).tolist()]
        for kind, where in kinds.items()
    }
    assert places == {kind: indices for kind, indices in expected.items() if indices}


def test_large_integers_stay_exact():
    assert statistics.statistics(np.array([2**62 + 1, 3])).max == 2**62 + 1


@given(st.lists(st.lists(st.floats(-1e300, 1e300) | st.just(np.nan), max_size=20), max_size=4))
def test_a_histogram_of_pieces_is_numpys_of_the_whole(pieces):
    bins = Bins.join(Bins.of([np.array(piece)]) for piece in pieces)
    whole = np.array([value for piece in pieces for value in piece if value == value])
    assert len(bins.counts) <= 98 and sum(bins.counts) == len(whole)
    if len(whole):
        assert bins.counts == tuple(np.histogram(whole, bins.edges)[0]) and bins.counts[0] and bins.counts[-1]


def test_the_largest_of_integers_that_float64_would_round_is_found():
    values = np.array([2**62 + 1, 2**62 + 3, 5])
    places = statistics.find_places(values, ((0, 3),), statistics.statistics(values), with_largest=True)
    assert places == {"largest": [(np.argmax(values),)]}
