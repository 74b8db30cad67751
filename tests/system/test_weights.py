"""A few of the sequences of which `make stress` runs 2,000."""

import tpunb
from tests.support.weights.machine import try_sequences


def test_no_sequence_of_cells_runs_and_crashes_gives_a_wrong_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tpunb.connect(simulate="v4-16") as tpu:
        counts = try_sequences(tpu, 30, crash_odds=2)
    assert counts["undos"] and counts["restarts"] + counts["restarts in a run"] + counts["retries"]
