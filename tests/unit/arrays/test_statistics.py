"""Statistics and histograms that are added up over pieces, against NumPy."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import numbers
from tpunb.arrays import cells, statistics
from tpunb.arrays.reducing import stacks
from tpunb.arrays.reducing.stacks import HostStack
from tpunb.arrays.reducing.tiling import MOST_VALUES
from tpunb.arrays.statistics import Bins
from tpunb.arrays.summaries import Stats
from tpunb.arrays.windows import Window, whole


@pytest.mark.parametrize(("width", "precision"), [(4, 1e-6), (8, 1e-12)])  # a device's arithmetic, and the host's
@pytest.mark.parametrize("dtype", numbers.DTYPES, ids=str)
def test_every_type_has_numpys_answers(dtype, width, precision):
    rng = np.random.default_rng([width, *dtype.name.encode()])
    for kind in numbers.KINDS:
        values = numbers.hard_values(rng, dtype, tuple(rng.integers(1, 9, rng.integers(1, 4))), kind)
        stack = HostStack(values[None], width)
        with mock.patch.object(stacks, "_VALUES_AT_ONCE", int(rng.choice([50, 2**16]))):
            numbers.check_statistics(stack, values, precision)
            numbers.check_places(stack, values)
            numbers.check_histogram(stack, values)


@given(st.integers(0, 1000), st.sampled_from([20, 2**20]))
def test_each_array_of_a_stack_has_its_own_answers(seed, at_once):
    rng = np.random.default_rng(seed)
    values = rng.normal(1e6, 1, (3, 6, 7))
    values.flat[rng.integers(values.size, size=12)] = rng.choice([np.nan, np.inf, -np.inf], 12)
    with mock.patch.object(stacks, "_VALUES_AT_ONCE", at_once):
        measured = statistics.Measurement(stack := HostStack(values), stacks.each_whole(stack))
        places = statistics.places_not_finite(stack)
    total, finite = Stats.total(measured.stats), values[np.isfinite(values)]
    assert (total.min, total.max, total.mean, total.std) == pytest.approx(
        (finite.min(), finite.max(), finite.mean(), finite.std()), rel=1e-8
    )
    for position, one in enumerate(values):
        assert places[position].get("NaN", []) == list(map(tuple, np.argwhere(np.isnan(one))[:3].tolist()))
        assert one[measured.place_of_largest(position)] == one[np.isfinite(one)].max()


def test_values_near_the_largest_overflow_nowhere():
    values = np.array([1.7e308, 1.7e308, 0, 0, -1.7e308, -1.7e308, *[0] * 10])
    total = Stats.total(statistics.statistics(HostStack(part[None])) for part in np.split(values, 8))
    assert total.std == pytest.approx(8.5e307) and abs(total.mean) < 1e293
    window = Window(whole(values.shape), (None, 0), (1, 4))
    means = cells.join(window, [cells.patch(window, window.spans, HostStack(values[None]))]).mean
    assert means.tolist() == [[8.5e307, -8.5e307, 0, 0]]


@pytest.mark.parametrize("value", [np.int32(-1), np.int32(2**31 - 1), np.uint32(2**32 - 1), np.float32(2 - 2**-23)])
def test_the_sums_of_the_largest_piece_fit_into_32_bits(value):
    with mock.patch.object(stacks, "_VALUES_AT_ONCE", MOST_VALUES):
        stats = statistics.statistics(HostStack(np.broadcast_to(value, (1, MOST_VALUES)), 4))
        window = Window(((0, MOST_VALUES),), (None, 0), (1, 1))
        measured = cells.measure(window, window.spans, HostStack(np.broadcast_to(value, (1, MOST_VALUES)), 4))
    assert measured.means.item() == stats.mean == value and stats.std == 0


def test_counts_pass_32_bits():
    class Repeating(HostStack):
        """Gives each piece the results of the first, as computing them all would take a minute."""

        def reduce(self, kernel, rulings):
            tiling, results = super().reduce(kernel, rulings)
            return tiling, [np.repeat(part, 2**18, axis=1) for part in results]

    stats = statistics.statistics(Repeating(np.tile(np.float32([1, 3, np.nan, np.inf]), (1, 2**14)), 4))
    assert (stats.finite, stats.nan, stats.inf, stats.mean, stats.std) == (2**33, 2**32, 2**32, 2, 1)


@given(st.lists(st.lists(st.floats(-1e300, 1e300) | st.just(np.nan), max_size=20), max_size=4))
def test_a_histogram_of_pieces_is_numpys_of_the_whole(pieces):
    bins = Bins.join(Bins.of(HostStack(np.array([piece]))) for piece in pieces)
    whole = np.array([value for piece in pieces for value in piece if value == value])
    assert len(bins.counts) <= 98 and sum(bins.counts) == len(whole)
    if len(whole):
        assert bins.counts == tuple(np.histogram(whole, bins.edges)[0]) and bins.counts[0] and bins.counts[-1]


@pytest.mark.parametrize("dtype", numbers.DTYPES, ids=str)
def test_a_checksum_sees_one_bit_and_an_exchange_but_not_the_pieces(dtype):
    values = np.zeros((1, 9, 10), dtype)
    values.view(np.uint8)[0, 2, 0] = 1
    flipped = values.copy()
    flipped.view(np.uint8)[0, 8, -1] ^= 1
    sums = [statistics.checksum(HostStack(one)) for one in (values, flipped, values[:, ::-1], values[:, :, ::-1])]
    with mock.patch.object(stacks, "_VALUES_AT_ONCE", 25):
        assert len(set(sums)) == 4 and statistics.checksum(HostStack(values)) == sums[0]
