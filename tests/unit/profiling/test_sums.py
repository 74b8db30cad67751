"""A profile's figures add up, and agree with a dashboard's. Made-up loops are counted out in whole milliseconds."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpunb.profiling.analysis.profile import Profile
from tpunb.profiling.analysis.summary import summarise
from tpunb.profiling.notes import Activity, Notes, StepNote
from tpunb.profiling.spans import Spans
from tpunb.profiling.trace import CPU, Chip, DeviceTrace, Doing, Exchange, Operation, Trace
from tpunb.run_log.figures import figures
from tpunb.run_log.history import History
from tpunb.views.profiles.profile import ProfileView

OPERATIONS = [Operation("jit_step(1)", f"fusion.{n}", "loop fusion") for n in range(2)]
OPERATIONS += [Operation("jit_step(1)", f"psum.{n}", "all-reduce", exchange=Exchange("all-reduce", f"psum.{n}")) for n in range(2)]  # fmt: skip
# A step: the time to load its batch, other Python, and its operations, each with a label, a delay and a length.
STEP = st.tuples(
    st.integers(0, 9),
    st.sampled_from([1, 2, 5, 200]),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), st.integers(1, 9)), min_size=1, max_size=5),
)


def seconds(rows):
    return Spans.of((start / 1e3, end / 1e3, label) for start, end, label in rows).in_order()


def play(steps, is_cpu, is_run):
    """Python runs ahead of the device. On a CPU, operations overlap. Gives the trace, the steps' ends and more."""
    notes, ops, runs, launches, loads = Notes(0, 0, "v6e-4"), [], [], [], set()
    python = free = 0
    for number, (load, other, program) in enumerate(steps):
        notes.samples += [Activity("INPUT", python * 10**6, (python + load) * 10**6, None)] * bool(load)
        loads.update(range(python, python + load))
        python += load + other
        launches.append((python - 0.5, python - 0.4, 0))
        notes.steps += [StepNote(number, python * 10**6, False)] * is_run
        began = start = free = max(free, python)
        for label, delay, length in program:
            start = delay + (start if is_cpu else free)
            ops.append((start, start + length, label))
            free = max(free, start + length)
        runs.append((began, free, 0))
    notes.end_ns = free * 10**6
    device = DeviceTrace("TPU:0", seconds(ops), seconds(ops).lengths, runs=seconds(runs))
    trace = Trace("vm", 0, CPU if is_cpu else Chip("TPU"), [device], OPERATIONS, ["jit_step(1)"], notes=notes)
    trace.doing, trace.event_names = {Doing.LAUNCH: seconds(launches)}, ["PjitFunction(step)"]
    doing = dict.fromkeys(loads, "input")
    for start, end, label in sorted(ops, key=lambda op: -op[2]):  # computing hides a collective
        doing |= dict.fromkeys(range(start, end), "compute" if label < 2 else "communication")
    return Profile([summarise(trace, 0)]), [end for _, end, _ in runs], doing


@settings(max_examples=60)
@given(st.lists(STEP, min_size=2, max_size=7), st.booleans())
def test_the_parts_the_operations_and_the_timeline_add_up(steps, is_cpu):
    profile, ends, doing = play(steps, is_cpu, is_run=True)
    assert [step.number for step in profile.steps] == list(range(1, len(steps)))

    def count(first, last):
        return Counter(doing.get(moment, "idle") for moment in range(ends[first - 1], ends[last]))

    for step in profile.steps:
        expected = count(step.number, step.number)
        assert [part * 1e3 for part in step.split] == pytest.approx(
            [expected[name] for name in step.split._fields], abs=1e-6
        )
    total = count(1, len(steps) - 1)
    assert 1e3 * sum(op.seconds for op in profile.ops) == pytest.approx(total["compute"] + total["communication"])
    assert 1e3 * sum(one.exposed_seconds for one in profile.collectives) == pytest.approx(
        total["communication"], abs=1e-6
    )
    assert all(0 <= one.exposed_seconds <= one.seconds - one.hidden_seconds + 1e-9 for one in profile.collectives)
    for number, timeline in profile.hosts[0].timelines.items():
        drawn = Counter()
        for start, end, tag in timeline.lanes["TPU:0"]:
            drawn[tag.kind] += round(1e3 * (end - start))
        assert +drawn == {kind: time for kind, time in count(number, number).items() if kind.startswith("co")}
    view = ProfileView(profile, "a loop")
    assert all(finding.seconds <= profile.split.seconds + 1e-9 for finding in view.findings) and " -0" not in repr(view)


@settings(max_examples=60)
@given(st.lists(STEP, min_size=2, max_size=9), st.booleans())
def test_a_step_takes_as_long_as_a_dashboard_says(steps, is_run):
    profile, ends, _ = play(steps, is_cpu=False, is_run=is_run)
    numbers = [step.number for step in profile.steps if step.number]
    assert numbers == list(range(1, len(steps)))
    history, zeros, times = History({"time": 0}), [0.0] * len(numbers), (np.diff(ends) / 1e3).tolist()
    history.add(
        {"type": "steps", "step": numbers, "seconds": times, "waiting": zeros, "compiling": zeros, "fenced": True}
    )
    assert [step.seconds for step in profile.steps if step.number] == pytest.approx(times)
    if profile.steps[0].number:  # a dashboard has a first step from before the trace
        pace = figures(history).pace
        assert (profile.split.seconds, profile.usual_seconds) == pytest.approx((pace.mean, pace.usual))
