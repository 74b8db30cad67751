"""Profiles of cells and of live runs, with faults planted in their loops."""

import contextlib
import gzip
import json

import pytest

import tpunb
from tests.support.processes import ctrl_c, wait_until
from tests.support.scripts import TRAIN
from tests.support.slices import write_files

SETUP = """
import tpunb
@jax.jit
def step(w, batch):
    hidden = jnp.tanh(batch @ w)
    return w + 1e-6 * hidden.mean(), hidden.sum()
w, batch = put(np.eye(256, dtype=np.float32)), put(np.ones((2048, 256), np.float32), ("data", "model"))
w, loss = step(*step(w, batch)[:1], batch)
def loader(seconds):
    while True:
        time.sleep(seconds)
        yield np.ones((512, 256), np.float32)
def is_tracing():
    return [thread.name for thread in threading.enumerate() if thread.name == "tpunb-profile"] != []
"""


@contextlib.contextmanager
def running(tpu, body, before=""):
    run = tpu.train(f"{before}\nfor n in tpunb.steps(None):\n    {body}", background=True)
    try:
        wait_until(lambda: run.dashboard().figures.done)
        yield run
    finally:
        run.stop()


def findings(profile):
    return {finding.kind: finding for finding in profile.findings}


def test_a_healthy_run_has_no_finding_goes_on_and_is_saved(tpu, tmp_path):
    prefetched = "batches = tpunb.shard_batches(loader(0), batch.sharding)"
    with running(tpu, "w, loss = step(w, next(batches)); tpunb.report(loss=loss)", prefetched) as run:
        profile = tpu.profile(steps=4, save=tmp_path / "logs")
        wait_until(lambda: run.dashboard().figures.done > profile.steps[-1].number + 2)
        assert run.state == "running"
    assert profile.findings == [] and profile.straggler is None, profile
    first = profile.steps[0].number
    assert [step.number for step in profile.steps] == list(range(first, first + 4))
    assert [device.host for device in profile.devices] == [host for host in range(4) for _ in range(4)]
    assert "This is a CPU profile" in repr(profile) and "hidden = jnp.tanh(batch @ w)" in repr(profile)
    (product,) = [op for op in profile.ops if "dot" in op.category]
    assert product.count == 4 * 16 and product.source.endswith(":5")
    (measured,), (listed,) = profile.collectives, tpu.comms("step(w, batch)").ops
    assert (measured.kind, measured.axes, measured.nbytes) == (listed.kind, ("data", "model"), listed.total_bytes)
    # The compiler has joined the two sums. They are so small that one takes as long as both.
    assert measured.estimate == pytest.approx(listed.seconds, rel=0.01) and measured.count == 4 * 16

    assert profile.saved.parent == tmp_path / "logs" / "plugins" / "profile"
    assert {file.name for file in profile.saved.iterdir()} == {*(f"host-{n}.xplane.pb" for n in range(4)), "timeline.json.gz"}  # fmt: skip
    opened = tpunb.read_profile(tmp_path / "logs")
    assert (opened.ops, opened.steps, opened.collectives) == (profile.ops, profile.steps, profile.collectives)
    events = json.loads(gzip.decompress((profile.saved / "timeline.json.gz").read_bytes()))["traceEvents"]
    # On one clock, no device can end its last all-reduce before every other has begun it.
    last = {event["tid"]: event for event in events if event["name"] == measured.name}
    assert len({event["pid"] for event in last.values()}) == 4
    assert max(one["ts"] for one in last.values()) < min(one["ts"] + one["dur"] for one in last.values()) + 1000


def test_slow_input_is_named(tpu):
    with running(tpu, "w, loss = step(w, next(batches))", "batches = tpunb.shard_batches(loader(0.2), batch.sharding)"):
        profile = tpu.profile()
    assert list(findings(profile)) == ["input"] and "in loader: time.sleep(seconds)" in profile.findings[0], profile
    assert "already loads ahead" in profile.findings[0].remedy
    assert profile.steps[1].split.input > 0.05 and "The input starves the devices" in profile.summary


@pytest.mark.parametrize("guard", [True, False])
def test_a_late_host_is_named_with_its_line(tpu, guard):
    loop = "for n in tpunb.steps(None):\n    time.sleep(0.25 * (host == 2))\n    w, loss = step(w, batch)"
    run = tpu.train(loop, background=True, guard=guard)
    try:
        profile = tpu.profile()
    finally:
        run.stop()
    assert profile.straggler == 2 and list(findings(profile)) == ["late host"], profile
    assert "time.sleep(0.25" in profile.findings[0] and profile.findings[0].seconds > 0.1


def test_an_exposed_gather_is_named_with_its_axes(tpu):
    tpu.run("""
@jax.jit(out_shardings=NamedSharding(mesh, P(None, "model")))
def gather(a):
    return 2 * a
large = put(np.ones((4096, 4096), np.float32), "data", "model")  # so that it takes far longer than chance delays
""")
    profile = tpu.profile("for _ in range(4): whole = gather(large)")
    assert "16 MiB over data" in findings(profile)["gather"] and "return 2 * a" in findings(profile)["gather"], profile
    assert len(profile.steps) == 3 and "Step 0 compiled, and is left out" in repr(profile)
    profile = tpu.profile("""for _ in range(3):
    moved = jax.device_put(batch, NamedSharding(mesh, P(None, "data")))
    back = jax.device_put(moved, NamedSharding(mesh, P("data")))""")
    assert profile.steps[-1].number == 2 and {one.source[-2:] for one in profile.collectives} == {":2", ":3"}, profile


def test_a_read_in_every_step_is_named_with_its_line(tpu):
    profile = tpu.profile("for _ in range(5):\n    w, loss = step(w, batch)\n    latest = float(loss)")
    assert list(findings(profile)) == ["read back"] and "line 3: latest = float(loss)" in profile.findings[0], profile
    assert tpu.pull("latest") > 0


def test_steps_that_compile_are_left_out_and_their_argument_is_named(tpu):
    sized = "batches = (put(np.ones((16 * (1 + n // 3), 256), np.float32), ('data', 'model')) for n in range(10**6))"
    with running(tpu, "w, loss = step(w, next(batches))", sized):
        profile = tpu.profile(steps=4)
    assert len(profile.steps) == 4 and all(step.number % 3 for step in profile.steps)
    assert "left out" in repr(profile)
    for compilation in profile.compilations:
        assert compilation.function == "step" and compilation.cause.startswith("`batch` is now float32[")
        assert compilation.place.source == "w, loss = step(w, next(batches))"
    assert profile.compilations


def test_an_unchanged_script_is_profiled_and_goes_on(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"train.py": TRAIN})
    run = tpu.run_script("train.py", ["--steps", -1, "--slow", 1], background=True)
    try:
        wait_until(lambda: (run.dashboard().figures.done or 0) > 3)
        profile = tpu.profile()
        wait_until(lambda: run.dashboard().figures.done > profile.steps[-1].number + 2)
        run.pause()
        with pytest.raises(tpunb.TpunbError, match="is paused"):
            tpu.profile()
    finally:
        run.stop()
        tpu.sync(off=True)
    assert len(profile.steps) == 3 and profile.straggler == 1, profile
    assert "train.py, line 22, in train: time.sleep" in profile.findings[0]


def test_no_tracer_outlasts_a_failure_or_an_interrupt(tpu, tmp_path):
    with pytest.raises(tpunb.RemoteError, match="ZeroDivisionError"):
        tpu.profile("1 / (host - 1)")
    wait_until(lambda: tpu.eval("is_tracing()") == [False] * 4)
    with pytest.raises(KeyboardInterrupt), ctrl_c((tmp_path / "begun").exists):
        tpu.profile(f"open('{tmp_path}/begun', 'w').close(); time.sleep(60)")
    with running(tpu, "w, loss = step(w, batch); time.sleep(0.05)") as run:
        before = run.dashboard().figures.done
        with pytest.raises(KeyboardInterrupt), ctrl_c(lambda: run.dashboard().figures.done > before + 10):
            tpu.profile(steps=1000)
        assert tpu.eval("is_tracing()") == [False] * 4 and run.state == "running"
    # A tracer that was still running would keep this one from seeing anything.
    assert tpu.profile("w, loss = step(w, batch)").ops


def test_a_run_that_ends_early_gives_the_steps_that_it_had(tpu):
    run = tpu.train("for n in tpunb.steps(12): w, loss = step(w, batch); time.sleep(0.1)", background=True)
    profile = tpu.profile(steps=50)
    run.wait()
    assert profile.steps[-1].number == 11 and "The run ended after" in repr(profile)


def test_mistakes_are_refused_before_anything_runs(tpu, tmp_path):
    (tmp_path / "file").touch()
    cases = [
        ({}, "No run is going"),
        ({"steps": 0}, "Can't profile 0 steps"),
        ({"code": "ran = 1", "save": "gs://bucket/x"}, "is a URL"),
        ({"code": "ran = 1", "save": tmp_path / "file"}, "Can't save the profile in"),
    ]
    for arguments, message in cases:
        with pytest.raises(tpunb.TpunbError, match=message):
            tpu.profile(**arguments)
    assert not tpu.pull("'ran' in globals()")
    assert "No program ran" in repr(tpu.profile("ran = 1"))


def test_a_collective_that_the_cpus_have_widened_has_no_estimate(tpu):
    tpu.run(SETUP + "halves, add_rows = batch.astype(jnp.bfloat16), jax.jit(lambda a: a.sum(0)); add_rows(halves);")
    profile = tpu.profile("add_rows(halves).block_until_ready();")
    assert [one.estimate for one in profile.collectives] == [None] and "ask %tpu_comms" in repr(profile)
