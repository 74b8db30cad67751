"""The numbers along axes."""

from hypothesis import given
from hypothesis import strategies as st

from tpunb.views.drawing.ticks import distinct_labels, linear_ticks, log_ticks


def read(label):
    return float(label.replace(",", ""))


@given(st.sampled_from([0, 123_456, 10_000.5, -3e-7, 5e18, 1e-200]), st.floats(1e-6, 1e3))
def test_labels_differ_and_say_their_values(low, spread):
    high = low + spread * (abs(low) or 1)
    ticks = linear_ticks(low, high, 5)
    assert 2 <= len({label for _, label in ticks}) == len(ticks) <= 6
    assert all(abs(read(label) - value) < (high - low) / 1000 for value, label in ticks)
    assert len(set(distinct_labels(low, high))) == 2


@given(st.floats(1e-30, 1e30), st.floats(1.01, 1e20))
def test_a_log_axis_has_a_few_ticks_within_it(low, factor):
    ticks = log_ticks(low, low * factor, 4)
    assert 1 <= len(ticks) <= 7 and all(low * 0.999 <= read(label) <= low * factor * 1.001 for _, label in ticks)
