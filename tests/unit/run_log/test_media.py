"""Texts, images and histograms in a run's history."""

import base64

import numpy as np
import pytest

from tests.support.run_logs import header, loop, metrics, retry
from tpunb.run_log.history import History
from tpunb.run_log.media import Media, read_medium


@pytest.mark.parametrize(
    "value",
    [
        {"image": '"><script>'},
        {"image": base64.b64encode(b"<svg>" * 10).decode()},
        {"image": "é"},
        {"histogram": {"first": 0, "exponent": 10**9, "counts": [1]}},
        {"histogram": {"first": 0, "exponent": 0, "counts": [-1]}},
        {"histogram": []},
        [1],
    ],
)
def test_what_is_damaged_is_left_out(value):
    assert read_medium(value) is None


@pytest.mark.parametrize("length, most", [(5, 256), (20_000, 16 * 2**20 // 80_000 + 1)])
def test_thinning_keeps_whole_reports_evenly_spaced_and_the_latest(length, most):
    media = Media()
    for first in range(0, 1000, 50):
        for rank in range(4):
            for step in range(first, first + 50):
                media.add(rank, step, f"{rank}{step}".ljust(length))
    items = media.items()
    assert most // 3 < len(items) <= most and (items[0].step, items[-1].step) == (0, 999)
    assert len(set(np.diff([item.step for item in items[:-1]]))) == 1
    assert all(len(item.by_rank) == 4 for item in items)


def test_each_report_stays_until_a_retry_runs_its_step_again():
    history = History(header())
    first = metrics([0, 0, 1, 2], sample=["a", "b", "c", "d"])
    for entry in [first, retry(), loop(1, 3), metrics([1], sample=["e"]), metrics([0], sample=["f"])]:
        history.add(entry)
    assert [item.by_rank[0] for item in history.media["sample"].items()] == ["a", "b", "e", "f"]
