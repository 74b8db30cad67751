"""Real TPU traces, where they are present, against xprof's figures."""

import gzip
import json
from collections import Counter

import pytest

import tpunb
from tests.support.traces import REAL

pytestmark = pytest.mark.skipif(not REAL.exists(), reason="there are no real traces here")


def test_every_operation_has_xprofs_time_and_count():
    profile = tpunb.read_profile(REAL / "v6e-offload.xplane.pb")
    rows = [row for row in json.loads((REAL / "v6e-offload.xprof.json").read_text()) if row["category"] != "IDLE"]
    assert {op.name: (op.category, op.count) for op in profile.ops} == {
        row["hlo_op_name"]: (row["category"], row["occurrences"]) for row in rows
    }
    assert {op.name: op.seconds * 1e6 for op in profile.ops} == pytest.approx(
        {row["hlo_op_name"]: row["total_self_time"] for row in rows}, rel=1e-6
    )
    theirs, ours = Counter(), Counter()
    for row in rows:
        theirs[row["category"]] += row["total_self_time"] / 1e6
    for device in profile.devices:
        ours.update(device.categories)
    assert ours == pytest.approx(theirs, rel=1e-6)
    idle = sum(device.idle_seconds for device in profile.devices)
    assert idle / (idle + ours.total()) == pytest.approx(0.134, abs=0.001)
    assert [op.source.rpartition("/")[2] for op in profile.ops if op.name == "all-reduce"] == [
        "host_offload_stress_test.py:38"
    ]
    assert "TPU v6 Lite" in repr(profile) and "CPU" not in repr(profile)
    assert "97% waiting for copies between memories and 3% computing" in profile.summary


def test_the_json_of_a_serving_step_has_the_published_sums():
    profile = tpunb.read_profile(REAL / "serving-step.trace.json.gz")
    device = profile.devices[0]
    expected = {"convolution fusion": 42.31, "custom-call": 17.01, "all-reduce": 3.43, "loop fusion": 2.64, "data formatting": 1.46}  # fmt: skip
    assert {name: device.categories[name] * 1e3 for name in expected} == pytest.approx(expected, rel=0.005)
    assert [device.name for device in profile.devices] == ["TPU:0", "TPU:1"]
    assert device.collective_seconds == pytest.approx(3.43e-3 + 12.6e-6, rel=0.005)  # with its four barriers
    assert sum(one.count for one in profile.collectives if one.kind == "all-reduce") == 2 * 129
    assert profile.straggler is None and profile.findings == []
    assert "missing" not in repr(profile)


def test_a_json_that_was_cut_says_so_with_the_programs_own_time(tmp_path):
    events = json.loads(gzip.decompress((REAL / "serving-step.trace.json.gz").read_bytes()))["traceEvents"]
    step = next(event for event in events if event.get("name", "").startswith("jit_step_fun("))
    kept = [event for event in events if event.get("ts", 0) < step["ts"] + step["dur"] / 3]
    (tmp_path / "cut.trace.json").write_text(json.dumps({"traceEvents": kept}))
    summary = tpunb.read_profile(tmp_path).summary
    assert summary.startswith(f"The trace is cut short: jit_step_fun ran for {step['dur'] / 1000:.1f} ms. Only 22.")
