"""Curves that ranks share."""

import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpunb.run_log.figures import figures
from tpunb.run_log.history import History
from tpunb.run_log.series import Metric


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.lists(st.sampled_from([1.0, 1.0, 1.0, 2.0, np.nan]), min_size=1, max_size=4))
    )
)
def test_each_rank_keeps_exactly_what_it_reported(batches):
    metric, plain = Metric(), {}
    for rank, values in batches:
        reported = plain.setdefault(rank, [])
        metric.extend(rank, range(len(reported), len(reported) + len(values)), values, [rank] * len(values))
        reported += values
    longest = max(plain.values(), key=len, default=[])
    agree = all(np.array_equal(values, longest[: len(values)], equal_nan=True) for values in plain.values())
    found = metric.distinct()
    assert len(found) == (min(1, len(plain)) if agree else len(plain))
    for rank, (steps, values, _) in found.items():
        np.testing.assert_array_equal(values, longest if agree else plain[rank])
        assert steps.tolist() == list(range(len(values)))


def test_memory_follows_the_steps_and_not_the_ranks_also_after_a_retry():
    def add_steps(start, stop, ranks):
        for first in range(start, stop, 1000):
            steps = list(range(first, first + 1000))
            for rank in ranks:
                history.add({"type": "metrics", "rank": rank, "step": steps, "time": ones, "values": {"loss": steps}})
                history.add(
                    {"type": "steps", "rank": rank, "step": steps, "seconds": ones, "waiting": ones, "compiling": zeros}
                )

    history, ones, zeros = History({"time": 0}), [1.0] * 1000, [0.0] * 1000
    tracemalloc.start()
    add_steps(0, 9000, range(16))
    add_steps(9000, 10_000, range(1, 16))  # rank 0 was lost before it had sent these
    history.add({"type": "attempt", "number": 1, "cause": ""})
    for rank in range(16):
        history.add({"type": "loop", "rank": rank, "start": 8000, "stop": 20_000})
    add_steps(8000, 20_000, range(16))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    ((steps, values, _),) = history.metrics["loss"].distinct().values()
    assert steps.tolist() == values.tolist() == list(range(20_000)) and figures(history).done == 20_000
    assert size < 16 * 20_000 * 10 * 8 / 4  # a quarter of what each rank's own columns would take
