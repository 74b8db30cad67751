"""What the real traces lack: steps, loops, asynchronous collectives, SparseCores and several hosts."""

import gzip
import json
import subprocess
import sys

import pytest

import tpunb
from tests.support.traces import STARTED_NS, Host, save_session, steady
from tpunb.profiling.perfetto import write_timeline
from tpunb.profiling.reading.files import read_file

GATHER = "(f32[512,512]{1,0}, f32[2048,512]{1,0}) all-gather-start(f32[512,512]{1,0} %w), replica_groups={{0,1,2,3}}, dimensions={0}"
GATHERED = "f32[2048,512]{1,0} all-gather-done((f32[512,512]{1,0}, f32[2048,512]{1,0}) %all-gather-start.3)"


@pytest.fixture(params=["xplane.pb", "trace.json.gz"])
def read(request, tmp_path):
    return lambda host: tpunb.read_profile(host.save(tmp_path / f"vm.{request.param}"))


def in_ms(*seconds):
    return [round(one * 1000, 6) for one in seconds]


def kinds(profile):
    return [finding.kind for finding in profile.findings]


def timeline_of(profile):
    return next(part for part in profile.record()["parts"] if part["kind"] == "timeline")


def looping():
    host = Host()
    host.tpu.run(0, 20)
    host.tpu.op("while.1", "while", 0, 18, flops=10**12)
    for start in (1, 9):
        host.tpu.op("conditional.2", "conditional", start, 7)
        host.tpu.op("fusion.3", "convolution fusion", start, 4, flops=5 * 10**11)
        host.tpu.op("psum.4", "all-reduce", start + 4, 2)
    host.tpu.op("copy.5", "data formatting", 19, 1)
    return host


def test_a_loop_counts_only_its_own_time(read):
    profile = read(looping())
    (device,) = profile.devices
    expected = {"convolution fusion": 8, "all-reduce": 4, "while": 4, "conditional": 2, "data formatting": 1}
    assert dict(zip(device.categories, in_ms(*device.categories.values()))) == expected
    assert in_ms(device.compute_seconds, device.collective_seconds, device.idle_seconds) == [15, 4, 1]
    assert sum(op.flops for op in profile.ops) == 10**12


def test_xprof_agrees_about_a_loop(tmp_path):
    pytest.importorskip("xprof")
    file = looping().save(tmp_path / "vm.xplane.pb")
    code = "import sys; from xprof.convert.raw_to_tool_data import xspace_to_tool_data as f; sys.stdout.buffer.write(f(sys.argv[1:], 'hlo_stats', {})[0])"
    table = json.loads(subprocess.run([sys.executable, "-c", code, file], capture_output=True, check=True).stdout)
    rows = [{column["id"]: cell["v"] for column, cell in zip(table["cols"], row["c"])} for row in table["rows"]]
    theirs = {row["hlo_op_name"]: row["total_self_time"] / 1e6 for row in rows if row["category"] != "IDLE"}
    assert {op.name: op.seconds for op in tpunb.read_profile(file).ops} == pytest.approx(theirs)


def test_a_healthy_loop_has_its_steps_and_speeds_and_no_finding(read):
    profile = read(steady())
    assert [in_ms(*step.split) for step in profile.steps] == [[9, 1, 0, 0]] * 5
    assert profile.findings == [] and profile.straggler is None and not profile.is_cpu
    assert profile.summary.startswith("A step takes 10 ms: 90% computing and 10% communicating.")
    assert (
        "The costliest operation is fusion.1 (convolution fusion, from model.py, line 10), with 90%" in profile.summary
    )
    assert [(op.name, op.count, op.source) for op in profile.ops] == [("fusion.1", 5, "model.py:10"), ("psum.2", 5, "model.py:20")]  # fmt: skip
    assert "459 T" in repr(profile) and "819 G" in repr(profile)
    (collective,) = profile.collectives
    assert (collective.kind, collective.members, collective.nbytes) == ("all-reduce", 8, 4096)


def test_speeds_are_given_as_shares_of_the_chips_peaks(tmp_path):
    text = repr(tpunb.read_profile(steady().save(tmp_path / "vm.xplane.pb")))
    assert "459 TFLOP/s (50%)" in text and "819 GB/s (50%)" in text and "918 TFLOP/s" in text


@pytest.mark.parametrize("marked_on", ["device", "host"])
def test_marked_steps_may_have_several_runs_each(read, marked_on):
    host = steady(steps=6)
    for step in range(3):
        if marked_on == "device":
            host.tpu.event("Steps", f"train {40 + step}", 1 + 20 * step, 20)
        else:  # Python is far ahead of the device
            host.python("train", step * 0.2, 0.2, step_num=40 + step)
    assert [(step.number, *in_ms(step.seconds)) for step in read(host).steps] == [(40, 20), (41, 20), (42, 20)]


@pytest.mark.parametrize(("runs", "expected"), [(7, [10, 20, 10]), (4, [10, 20])])
def test_marked_steps_have_the_runs_that_they_launched(read, runs, expected):
    """One run is under way when the trace begins, and two are launched after the steps. The trace may end early."""
    host = Host()
    for run in range(runs):
        host.tpu.run(10 * run, 10)
        host.tpu.op("fusion.1", "loop fusion", 10 * run, 10)
    for start in (1.1, 2.1, 2.5, 3.1, 5, 6):
        host.python("PjitFunction(step)", start, 0.1)
    for step in (1, 2, 3):
        host.python("train", step, 0.9, step_num=step)
    if runs == 4:  # only a launch that comes after a run's end can show that the run is an earlier one's
        host.cpu.lines["main/1"] = [(*one[:3], one[3] + 10, *one[4:]) for one in host.cpu.lines["main/1"]]
    assert in_ms(*(step.seconds for step in read(host).steps)) == expected


def test_an_annotation_around_the_launch_is_no_input(read):
    host = steady(gap=10)
    for step in range(5):
        host.python("train_batch", 0.5 + 20 * step, 19)
    assert read(host).findings == []


def test_one_long_step_is_told_from_the_others(read):
    host = Host()
    for start in (0, 10, 20, 530, 540):
        host.step(start, 9)
    assert "135 ms on average (step 3 takes 510 ms, and most 10 ms)" in read(host).summary


def test_a_first_step_without_the_wait_before_it_is_left_out(read):
    profile = read(steady(steps=3, gap=100))
    assert [(step.number, *in_ms(step.seconds)) for step in profile.steps] == [(1, 110), (2, 110)]
    assert "A step takes 110 ms" in profile.summary and "Step 0 is left out" in repr(profile)


@pytest.mark.parametrize(("numbers", "expected"), [([1, 2] * 3, [20] * 3), ([1, 2, 3, 3, 3], [10] * 5), ([1, 1, 2] * 2, [10] * 6)])  # fmt: skip
def test_programs_of_one_name_that_take_turns_are_one_step(read, numbers, expected):
    host = Host()
    for position, number in enumerate(numbers):
        host.tpu.run(10 * position, 10, f"jit_reshard({number})")
        host.tpu.op("copy.1", "data formatting", 10 * position, 10)
    assert in_ms(*(step.seconds for step in read(host).steps)) == expected


@pytest.mark.parametrize("says_so", [True, False])
def test_the_lost_end_of_a_trace_is_not_idle(read, says_so):
    host = steady(steps=3)
    host.tpu.op("fusion.1", "convolution fusion", 31, 2)
    for step in range(6):
        host.python("train", 0.5 + 10 * step, 10, step_num=step)
        if step >= 3:
            host.python("PjitFunction(step)", 0.9 + 10 * step, 0.05)
    if says_so:
        host.tpu.event("XLA TraceMe", "Trace Buffers Dropped", 33, 28)
    else:
        host.tpu.run(31, 10)
    profile = read(host)
    assert [in_ms(*step.split[:2], round(step.split.idle, 2)) for step in profile.steps] == [[9, 1, 0]] * 3
    assert profile.findings == [] and "Part of the trace is missing on host 0" in repr(profile)


def test_a_step_of_which_the_middle_was_dropped_is_left_out(read):
    host = Host()
    for start in (0, 10, 20, 130, 140):
        host.step(start, 9)
    host.tpu.event("XLA TraceMe", "Trace Buffers Dropped", 30, 100)
    profile = read(host)
    assert set(in_ms(*(step.seconds for step in profile.steps))) == {10} and profile.devices[0].idle_seconds < 1e-9


def test_a_barrier_is_a_wait_for_the_late_host(tmp_path):
    waiting = Host()
    for start in range(1, 81, 16):
        waiting.tpu.run(start, 16)
        waiting.tpu.event("XLA TraceMe", "barrier-cores", start, 6)
        waiting.tpu.op("fusion.1", "convolution fusion", start + 6, 10)
    profile = tpunb.read_profile(save_session(tmp_path, [waiting, steady(compute=10, wait=0, gap=6, first=7)]))
    assert profile.straggler == 1 and in_ms(profile.findings[0].seconds, profile.devices[0].collective_seconds) == [
        6,
        24,
    ]
    assert "waiting for the other devices" in [tag["name"] for tag in timeline_of(profile)["tags"]]


def test_input_that_makes_a_host_late_is_one_finding(tmp_path):
    late = steady(gap=6, first=7)
    for step in range(5):
        late.python("load_batch", 1 + 16 * step, 5.8)
    (finding,) = tpunb.read_profile(save_session(tmp_path, [steady(wait=7), late])).findings
    assert finding.kind == "input" and "That makes host 1 late" in finding and "shard_batches" in finding.remedy


def test_an_exposed_all_to_all_is_a_finding(read):
    host = steady(gap=5)
    hlo = "f32[512,512]{1,0} all-to-all(f32[512,512]{1,0} %x), replica_groups={{0,1,2,3}}, dimensions={0}"
    for step in range(5):
        host.tpu.op("all-to-all.3", "all-to-all", 11 + 15 * step, 5, hlo, source="model.py:40")
    (finding,) = read(host).findings
    assert (finding.kind, finding.place.line, *in_ms(finding.seconds)) == ("resharding", 40, 5)


@pytest.mark.parametrize("lines", [(2, 2), (2, 4)])
def test_the_waits_in_two_programs_of_one_name_add_up(tmp_path, lines):
    host = Host()
    for turn in range(8):
        hlo = f"f32[512,512]{{1,0}} all-to-all(f32[512,512]{{1,0}} %x), dimensions={{{turn % 2}}}"
        host.tpu.run(5 * turn, 5, f"jit_reshard({turn % 2})")
        host.tpu.op("all-to-all", "all-to-all", 5 * turn, 5, hlo, source=f"a.py:{lines[turn % 2]}", program_id=turn % 2)
    profile = tpunb.read_profile(save_session(tmp_path, [host, host]))
    assert in_ms(profile.findings[0].seconds) == [10] and {one.place.line for one in profile.collectives} == set(lines)


def test_the_filter_finds_every_operation_and_each_is_on_the_timeline(read):
    host = Host()
    for number in range(1200):
        host.tpu.op(f"fusion.{number}", "loop fusion", number, 1 - number / 2000, source=f"model.py:{number % 2}")
    profile = read(host)
    for title, group in (("Category", "loop fusion"), ("Source line", "model.py, line 1")):
        (found,) = profile.answer("search", {"title": title, "wanted": "FUSION.1199"})["nodes"]
        (row,) = found["children"]
        assert found["keys"][0] == group and row["keys"][1] == pytest.approx(0.4005e-3)
        assert [tag["name"] for tag in timeline_of(profile)["tags"] if tag["mark"] == row["mark"]] == ["fusion.1199"]


def test_a_step_that_compiles_every_time_is_a_finding_without_notes(read):
    host = Host()
    for start in (0, 1010, 2020):
        host.python("PjitFunction(step)", start, 999)
        host.python("backend_compile", start + 1, 998)
        host.tpu.run(start + 1000, 10)
        host.tpu.op("fusion.1", "loop fusion", start + 1000, 10)
    assert "step is compiled again and again" in read(host).summary


def test_a_host_that_began_to_trace_a_step_later_has_no_wrong_clock(tmp_path):
    profile = tpunb.read_profile(save_session(tmp_path, [steady(8), steady(7, started_ns=STARTED_NS + 10**7)]))
    assert "correct clocks" not in profile.html() and len(profile.steps) == 8
    first, second = ([in_ms(*block[:2]) for block in lane["blocks"]] for lane in timeline_of(profile)["lanes"] if lane["name"] == "TPU:0")  # fmt: skip
    assert first == second


def gathering(hiding, stall, has_async_line=True):
    host = Host()
    for step in range(4):
        start = step * (hiding + stall + 2)
        host.tpu.run(start, hiding + stall + 2)
        host.tpu.op("all-gather-start.3", "all-gather-start", start, 0, GATHER, source="model.py:30")
        host.tpu.op("fusion.1", "convolution fusion", start, hiding)
        host.tpu.op("all-gather-done.9", "all-gather-done", start + hiding, stall, GATHERED)
        host.tpu.op("slice-start.4", "async-start", start + hiding + stall, 2)
        if has_async_line:
            host.tpu.op("all-gather-start.3", "all-gather-start", start, hiding + stall, GATHER, "Async XLA Ops", source="model.py:30")  # fmt: skip
    return host


@pytest.mark.parametrize("has_async_line", [True, False])
def test_an_asynchronous_gather_is_exposed_only_while_nothing_is_computed(read, has_async_line):
    profile = read(gathering(2, 6, has_async_line))
    (gather,) = profile.collectives
    assert (gather.kind, gather.count, gather.nbytes, gather.members) == ("all-gather", 4, 4 << 20, 4)
    assert in_ms(gather.seconds, gather.hidden_seconds, gather.exposed_seconds) == [32, 8, 24]
    assert in_ms(profile.devices[0].collective_seconds, sum(profile.devices[0].categories.values())) == [24, 40]
    (finding,) = profile.findings
    assert finding.kind == "gather" and in_ms(finding.seconds) == [6]
    assert "4 MiB" in finding and "model.py, line 30" in finding and "hides 25%" in finding


def test_a_hidden_gather_is_no_finding(read):
    assert read(gathering(9, 0.1)).findings == []


def test_a_collective_on_the_sparsecores_counts_once(read):
    host = Host()
    host.tpu.run(0, 10)
    host.tpu.op("all-reduce.8.cloned.1.call-start", "async-start", 0, 0)
    host.tpu.op("fusion.1", "loop fusion", 0, 4)
    host.tpu.op("all-reduce.8.cloned.1.call-done", "async-done", 4, 3)
    host.tpu.op("fusion.2", "loop fusion", 7, 3)
    for core in range(2):
        plane = host.add(f"/device:TPU:0 SparseCore {core}")
        plane.op("all-reduce.8.cloned.1", "all-reduce", 1, 6, line="Sparse Core Ops")
    profile = read(host)
    (device,), (collective,) = profile.devices, profile.collectives
    assert in_ms(device.collective_seconds, collective.seconds, collective.hidden_seconds) == [3, 6, 3]


@pytest.mark.parametrize("event", ["DevicePut", "load_batch", "$loader.py:12 __next__"])
def test_idle_time_during_input_is_waiting_for_input(read, event):
    host = steady(gap=10)
    for step in range(1, 5):
        host.python(event, 1 + 20 * step - 12, 8)  # of which 2 ms are hidden behind the step before
    profile = read(host)
    assert in_ms(*profile.steps[2].split) == [9, 1, 6, 4]
    assert kinds(profile) == ["input"]


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        ([(1 + 13 * step, 10.5) for step in range(5)], ["read back"]),
        ([(14 + 13 * step, 0.5) for step in range(4)], []),  # of the step before, while the device has work
        ([(1, 10.5)], []),
        ([(70 + step, 0.5) for step in range(5)], []),  # after the loop
    ],
)
def test_only_a_read_that_drains_the_device_in_every_step_is_a_finding(read, reads, expected):
    host = steady(gap=3)
    for start, length in reads:
        host.python("np.asarray(jax.Array)", start, length)
    profile = read(host)
    assert kinds(profile) == expected
    assert in_ms(*(finding.seconds for finding in profile.findings)) == [2.5] * len(expected)


def test_a_read_that_ends_just_before_the_work_does_is_a_finding(read):
    host = steady(gap=3)
    for step in range(5):
        host.python("np.asarray(jax.Array)", 1 + 13 * step, 9.7)
    assert kinds(read(host)) == ["read back"]


def test_a_read_costs_no_more_than_the_work_that_could_overlap(read):
    host = steady(gap=40)
    for step in range(5):
        host.python("np.asarray(jax.Array)", 1 + 50 * step, 10.5)
    (finding,) = (one for one in read(host).findings if one.kind == "read back")
    assert in_ms(finding.seconds) == [10]


def test_a_step_that_compiles_is_left_out_and_said_to_be(read):
    host = steady(steps=2)
    host.python("PjitFunction(step)", 21, 500)
    host.python("backend_compile_and_load", 100, 400)
    for start in (522, 532):
        host.step(start, 9)
    profile = read(host)
    assert [(step.number, *in_ms(step.seconds)) for step in profile.steps] == [(0, 10), (1, 10), (3, 10)]
    assert "Step 2 compiled, and is left out." in repr(profile)
    assert [(one.function, *in_ms(one.seconds)) for one in profile.compilations] == [("step", 479)]
    assert profile.ops[0].count == 4  # as xprof counts


@pytest.mark.parametrize(
    ("late", "cause"), [(steady(compute=15), "compute for 6 ms longer"), (steady(gap=6, first=7), "stand idle")]
)
def test_the_late_host_is_the_one_that_does_not_wait(tmp_path, late, cause):
    profile = tpunb.read_profile(save_session(tmp_path, [steady(wait=7), steady(wait=7), late]))
    assert profile.straggler == 2 and [device.host for device in profile.devices] == [0, 1, 2]
    (finding,) = profile.findings
    assert in_ms(finding.seconds) == [6] and finding.startswith("Host 2 is late") and cause in finding
    assert "late by 6 ms" in repr(profile)


def test_one_slow_step_makes_no_straggler(tmp_path):
    hosts = Host(), Host()
    for step, start in enumerate([0, 10, 20, 60, 70, 80]):
        hosts[0].step(start, 9, 31 if step == 2 else 1)
        hosts[1].step(start, 39 if step == 2 else 9, 1)
    assert tpunb.read_profile(save_session(tmp_path, hosts)).straggler is None


@pytest.mark.parametrize("clock_error_ms", [0, 3])
def test_hosts_are_drawn_on_one_clock(tmp_path, clock_error_ms):
    # The second host began to trace 20 ms earlier, so its own times are 20 ms larger.
    second = steady(first=21, started_ns=STARTED_NS + (clock_error_ms - 20) * 10**6)
    profile = tpunb.read_profile(save_session(tmp_path, [steady(), second]))
    lanes = [lane["blocks"] for lane in timeline_of(profile)["lanes"] if lane["name"] == "TPU:0"]
    assert [[in_ms(start, end) for start, end, _ in lane] for lane in lanes] == [[[0, 9], [9, 10]]] * 2
    assert ("by up to 3 ms" in profile.html()) == bool(clock_error_ms)


def test_a_step_of_very_many_operations_keeps_the_long_ones(tmp_path):
    host = Host()
    for number in range(5000):
        host.tpu.op(f"fusion.{number % 50}", "loop fusion", number * 0.001, 0.001)
    host.tpu.op("long", "convolution fusion", 5, 3)
    timeline = timeline_of(tpunb.read_profile(host.save(tmp_path / "vm.xplane.pb")))
    (blocks,) = [lane["blocks"] for lane in timeline["lanes"]]
    assert len(blocks) <= 2000 and in_ms(sum(end - start for start, end, _ in blocks)) == [8]
    assert timeline["tags"][blocks[-1][2]]["name"] == "long"


def test_the_source_is_the_users_line_whichever_way_the_stack_is_written(read):
    library, host = "/env/site-packages/flax/linear.py:5", Host()
    stack = [f"{library}:1", "model.py:7:2", "train.py:9:0"]
    host.tpu.op("a", "loop fusion", 0, 2, source=library, source_stack="\n".join(stack))
    host.tpu.op("b", "loop fusion", 2, 1.5, source=library, source_stack="\n".join(reversed(stack)))
    host.tpu.op("c", "loop fusion", 4, 1)
    assert [op.source for op in read(host).ops] == ["model.py:7", "model.py:7", None]


def test_names_in_a_trace_stay_text(read):
    host = steady()
    host.tpu.op("<img src=x>", "<script>", 60, 50, source="a<b>.py:1")
    shown = read(host).html()
    assert "&lt;script&gt;" in shown and "&lt;b&gt;.py" in shown and "<script>" not in shown and "src=x>" not in shown


def test_the_timeline_for_perfetto_has_all_hosts_and_only_nested_slices(tmp_path):
    crossing = gathering(2, 6)
    crossing.tpu.op("all-reduce-start", "all-reduce-start", 5, 6, line="Async XLA Ops")
    traces = [read_file(host.save(tmp_path / "vm.xplane.pb"))[0] for host in (crossing, looping())]
    write_timeline(tmp_path / "timeline.json.gz", zip(["host 0", "host 1"], traces, [0, 0.5]))
    events = json.loads(gzip.decompress((tmp_path / "timeline.json.gz").read_bytes()))["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == ["host 0", "host 1"]
    slices = [(event["tid"], event["ts"], event["ts"] + event["dur"]) for event in events if event["ph"] == "X"]
    assert len(slices) == (4 * 6 + 1) + 9
    assert not [(a, b) for a in slices for b in slices if a[0] == b[0] and a[1] < b[1] < a[2] < b[2]]
    assert [(event["ts"], event["dur"]) for event in events if event["name"] == "copy.5"] == [(519_000, 1000)]
