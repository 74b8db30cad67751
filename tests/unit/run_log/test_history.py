"""Thinning a run's curves."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tpunb.run_log.history import downsample


@given(st.integers(1, 50_000), st.integers(0, 10**6))
def test_downsampling_keeps_spikes(count, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=count)
    values[rng.integers(count, size=3)] = np.nan
    values[spike := rng.integers(count)] = 1e6
    steps, kept = downsample(np.arange(count), values, 100)
    assert len(kept) <= 202 and spike in steps and np.nanmin(kept) == np.nanmin(values)
    assert (np.diff(steps) > 0).all() and steps[-1] == count - 1
