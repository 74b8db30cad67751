"""The arithmetic of spans, against counting whole milliseconds one by one."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpunb.profiling.reading.columns import read_columns
from tpunb.profiling.reading.schema import MESSAGES
from tpunb.profiling.spans import Spans

PAIRS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12)).map(lambda pair: (pair[0], sum(pair))), max_size=12)


def spans(pairs):
    return Spans.of((start, end, 0) for start, end in pairs)


@given(PAIRS, PAIRS)
def test_a_union_covers_what_its_spans_cover(pairs, windows):
    covered = {time for pair in pairs for time in range(*pair)}
    union = spans(pairs).union()
    assert union.within(spans(windows)).tolist() == [len(covered & set(range(*window))) for window in windows]
    assert (union.index_at(np.arange(-1, 55) + 0.5) >= 0).tolist() == [time in covered for time in range(-1, 55)]


def test_a_parent_is_the_smallest_span_around():
    nested = spans([(0, 10), (0, 4), (1, 2), (4, 10), (5, 5), (10, 12), (11, 13)])
    assert nested.in_order().parents().tolist() == [-1, 0, 1, 0, -1, -1, -1]


NUMBER = st.none() | st.integers(0, 2**60)


@given(st.lists(st.tuples(st.integers(1, 9), NUMBER, NUMBER, NUMBER, NUMBER), max_size=20))
def test_columns_hold_each_events_own_fields_whichever_are_left_out(rows):
    def event(label, offset, duration, other, wanted):
        stats = [{"metadata_id": 1, "text": b"x"}, {"metadata_id": 4, "int": -1}]
        stats += [{"metadata_id": n, "uint": value} for n, value in ((2, other), (3, wanted)) if value is not None]
        return MESSAGES["Event"](metadata_id=label, offset_ps=offset, duration_ps=duration, stats=stats)

    found = np.transpose(read_columns([event(*row).SerializeToString() for row in rows], stat_id=3)).tolist()
    assert found == [[a, b or 0, c or 0, -1 if wanted is None else wanted] for a, b, c, _, wanted in rows]
