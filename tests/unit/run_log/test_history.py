"""A run's rows, and thinning its curves."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpunb.run_log.history import downsample, rows


@given(st.integers(1, 50_000), st.integers(0, 10**6))
def test_downsampling_keeps_spikes(count, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=count)
    values[rng.integers(count, size=3)] = np.nan
    values[spike := rng.integers(count)] = 1e6
    steps, kept = downsample(np.arange(count), values, 100)
    assert len(kept) <= 202 and spike in steps and np.nanmin(kept) == np.nanmin(values)
    assert (np.diff(steps) > 0).all() and steps[-1] == count - 1


def test_a_retried_script_replaces_each_metric_from_where_it_writes_it_again():
    def wrote(name, steps, value):
        columns = {"step": steps, "time": [0] * len(steps), "values": {name: [value] * len(steps)}}
        return {"type": "metrics", "tapped": True, "host": 0, "rank": 0, **columns}

    log = [wrote("loss", [0, 1, 2, 3], 1), wrote("accuracy", [0], 1), {"type": "attempt"}, wrote("loss", [2], 2)]
    found = [(row["step"], row["loss"], row.get("accuracy")) for row in rows(log)]
    assert found == [(0, 1, 1), (1, 1, None), (2, 2, None)]
