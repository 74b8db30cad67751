"""JAX's tracer in this process: the causes of compilations, the lines of operations, and reads."""

import functools
import gc
import inspect
import sys
import threading
import time
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tpunb
from tests.support.processes import wait_until
from tests.support.topologies import slice_info
from tpunb.backends.jax.guard import locations
from tpunb.backends.jax.hooks import compilations, launching
from tpunb.backends.jax.profiling import executables, tracer
from tpunb.backends.prefetch import Prefetcher
from tpunb.process.patches import Patches
from tpunb.profiling.analysis.profile import Profile
from tpunb.profiling.capture import Capture
from tpunb.profiling.reading import xplane
from tpunb.profiling.sampler import look_at, look_at_thread
from tpunb.profiling.trace import Doing
from tpunb.views.profiles.profile import ProfileView


@pytest.fixture(autouse=True)
def hooked():
    compilations.install()
    launching.install()
    with (
        mock.patch.object(compilations, "listeners", [executables.note]),
        mock.patch.object(launching, "_listeners", []),
    ):
        executables.follow_launches.__wrapped__()
        yield


@pytest.fixture
def numbered():
    patches, limit = Patches(), jax.config.jax_traceback_in_locations_limit
    locations.make_alike(patches, in_programs=True)
    yield
    patches.undo()
    jax.config.update("jax_traceback_in_locations_limit", limit)


def put(shape, *spec):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    return jax.device_put(np.ones(shape, np.float32), NamedSharding(mesh, P(*spec)))


def take(work):
    tracer.wait_for_devices()
    capture = Capture(tracer.start_tracer, slice_info("v6e-4"), 0, 0)
    try:
        work()
        tracer.wait_for_devices()
    finally:
        capture.stop()
    return capture.finish(keeps_file=True)


def profile_of(work):
    return ProfileView(Profile([take(work).summary]), "the test")


def line_with(text, function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def model(x, w):
    y = jnp.where(x > 0, x, 0) @ w
    return y.sum(axis=0)


@pytest.mark.parametrize("has_numbers", [False, True])
def test_operations_have_their_lines_and_collectives_their_axes(request, has_numbers):
    if has_numbers:
        request.getfixturevalue("numbered")
    step, x, w = jax.jit(lambda x, w: model(x, w)), put((256, 256), "data", "model"), put((256, 256), "model")
    step(put((8, 256), "model"), put((256, 256)))  # another program of that name
    profile = profile_of(lambda: [step(x, w) is None for _ in range(3)])  # whose results are dropped
    assert [op.source for op in profile.ops if "dot" in op.category] == [line_with("@ w", model)]
    assert {(one.axes, one.source) for one in profile.collectives} == {
        (("model",), line_with("@ w", model)),
        (("data",), line_with("y.sum", model)),
    }
    assert {(op.program, op.count) for op in profile.ops} == {("jit__lambda", 3 * 4)}
    assert profile.is_cpu and "This is a CPU profile" in repr(profile)
    assert [step.number for step in profile.steps] == [1, 2] and "Step 0 compiled" in repr(profile)


def test_numbered_locations_are_the_same_wherever_a_program_is_written_and_called(numbered):
    def fingerprint(file, blank_lines):
        scope, code = {"jax": jax, "x": put((8, 8), "data")}, "jax.jit(lambda a: jax.nn.relu(a @ a).sum()).lower(x)"
        lowered = eval(compile("\n" * blank_lines + code, file, "eval"), scope)
        return lowered.compile().as_text(), lowered.compile().runtime_executable().fingerprint

    first = fingerprint("/host0/train.py", 0)
    assert first == fingerprint("/host1/train.py", 5) and locations.FILE in first[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"batch": {"x": np.ones(5, np.float32)}}, "`batch['x']` is now float32[5], and was float32[4]."),
        ({"batch": {"x": np.ones(4, np.int32)}}, "`batch['x']` is now int32[4], and was float32[4]."),
        ({"batch": {"x": np.ones(4, np.float32), "mask": None}}, "`batch` has another pytree structure."),
        ({"rate": 0.5}, "`rate` is now float32[] from a Python number, and was float32[]."),
        ({"depth": 3}, "The static argument `depth` is now 3, and was 2."),
        ({"mode": "eval"}, "The static argument `mode` is now 'eval', and was 'train'."),
    ],
)
def test_a_recompilation_names_its_argument_and_its_line(change, cause):
    @functools.partial(jax.jit, static_argnames=("depth", "mode"))
    def step(batch, rate, depth, *, mode):
        return batch["x"] * rate * depth

    def call(batch=None, rate=np.float32(1), depth=2, mode="train"):  # noqa: B008
        return step(batch or {"x": np.ones(4, np.float32)}, rate, depth, mode=mode)

    call()
    (compilation,) = profile_of(lambda: call(**change)).compilations
    assert (compilation.function, compilation.cause) == ("step", cause)
    assert f"{__file__}:{compilation.place.line}" == line_with("return step(", call)


def test_a_new_sharding_and_a_new_jit_are_causes_too():
    double = jax.jit(lambda x: 2 * x)
    double(put(8, "data"))
    (moved,) = profile_of(lambda: double(put(8, "model"))).compilations
    assert "`x` is now sharded as P" in moved.cause and moved.cause.index("'model'") < moved.cause.index("'data'")
    x = put(8, "data")
    profile = profile_of(lambda: [jax.jit(lambda x: 3 * x)(x) for _ in range(3)])
    assert ["jitted anew" in one.cause for one in profile.compilations] == [False, True, True]
    assert [finding.kind for finding in profile.findings if "again and again" in finding] == ["recompiling"]


def test_a_saved_trace_gives_the_same_view_and_a_newer_one_is_refused(tmp_path):
    step, x, w = jax.jit(lambda x, w: model(x, w).sum()), put((256, 256), "data", "model"), put((256, 256), "model")

    def loop():
        for _ in range(5):
            float(step(x, w))
            time.sleep(0.03)

    taken, file = take(loop), tmp_path / "host-0.xplane.pb"
    file.write_bytes(taken.file)
    live, opened = ProfileView(Profile([taken.summary]), "the test"), tpunb.read_profile(file)
    assert (opened.ops, opened.steps, opened.collectives) == (live.ops, live.steps, live.collectives)
    assert {finding.kind: finding.place.source for finding in opened.findings} == {
        "read back": "float(step(x, w))",
        "python": "time.sleep(0.03)",
    }
    with mock.patch("tpunb.profiling.notes.VERSION", 99):
        file.write_bytes(taken.file + xplane.notes_as_plane(xplane.read_xplane(taken.file).notes))
    with pytest.raises(tpunb.TpunbError, match="a newer tpunb saved it"):
        tpunb.read_profile(file)


def test_jaxs_own_log_directory_opens_and_its_tracer_is_not_disturbed(tmp_path):
    step, x, w = jax.jit(lambda x, w: model(x, w)), put((256, 256), "data", "model"), put((256, 256), "model")
    step(x, w).block_until_ready()
    with jax.profiler.trace(tmp_path):
        with pytest.raises(tpunb.TpunbError, match="stop_trace"):
            tracer.start_tracer()
        for number in (6, 7, 8):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                step(x, w).block_until_ready()
    whole, exported = tpunb.read_profile(tmp_path), tpunb.read_profile(next(tmp_path.rglob("*.trace.json.gz")))
    assert [[step.number for step in one.steps][-2:] for one in (whole, exported)] == [[7, 8]] * 2
    assert {op.name: op.count for op in whole.ops} == {op.name: op.count for op in exported.ops}
    assert {op.count for op in whole.ops} == {3 * 4} and exported.is_cpu
    assert [op.source for op in whole.ops if "dot" in op.category] == [line_with("@ w", model)]


def test_a_cpus_json_has_the_times_of_its_xplane(tmp_path):
    step, w = jax.jit(lambda w: jnp.tanh(w @ w)), jnp.ones((700, 700))
    step(w).block_until_ready()
    with jax.profiler.trace(tmp_path):
        for _ in range(4):
            step(w).block_until_ready()
    whole, exported = tpunb.read_profile(tmp_path), tpunb.read_profile(next(tmp_path.rglob("*.trace.json.gz")))
    times = [{op.name: op.seconds for op in profile.ops} for profile in (exported, whole)]
    assert times[0] == pytest.approx(times[1], rel=0.01, abs=1e-5)


def test_a_cell_that_is_mostly_outside_its_steps_is_said_to_be():
    step, x = jax.jit(lambda x: 2 * x), put(8, "data")
    step(x)
    profile = profile_of(lambda: [step(x), step(x).block_until_ready(), time.sleep(0.5)])
    assert "The cell took " in repr(profile)


def test_the_iterations_of_a_cell_are_its_steps_however_often_each_runs_the_program():
    double, x = jax.jit(lambda x: 2 * x), put(8, "data")

    def loop():
        double(double(x))  # which compiles
        for _ in range(4):
            time.sleep(0.01)
            double(double(x)).block_until_ready()

    profile = profile_of(loop)
    assert profile.steps[-1].number == 3 and "A step is 2 runs of jit__lambda" in repr(profile)


@pytest.mark.parametrize("has_numbers", [False, True])
def test_a_resharding_has_the_line_that_asked_for_it(request, has_numbers):
    if has_numbers:
        request.getfixturevalue("numbered")
    x, whole = put((64, 64), "data"), put(1).sharding

    @jax.jit
    def step(x):
        y = jnp.tanh(x)
        return 2 * jax.lax.with_sharding_constraint(y, whole)

    (gather,) = profile_of(lambda: step(x)).collectives
    assert gather.source == line_with("with_sharding_constraint", step)


def test_a_program_without_lines_of_the_users_has_the_line_that_launched_it():
    x, elsewhere = put((64, 64), "data"), put((64, 64), None, "data").sharding
    move = jax.jit(eval(compile("lambda x: x", "/site-packages/library.py", "eval")), out_shardings=elsewhere)
    move(x)

    def work():
        return move(x)

    assert {one.source for one in profile_of(work).collectives} == {line_with("move(x)", work)}


def test_what_is_remembered_of_a_program_lets_it_go():
    compiled = jax.jit(lambda x: 5 * x).lower(put(8, "data")).compile()
    executable = weakref.ref(compiled._executable)
    assert executable() in executables.alive()
    del compiled
    jax.clear_caches()
    gc.collect()
    assert executable() is None


def test_only_the_call_that_gets_a_batch_is_input():
    seen = []

    def look(*_):
        seen.append(look_at(sys._getframe())[0])
        return 0, 0

    train_step, stream = look, iter(look, None)
    for _ in range(30):  # as Python specialises the calls on the way
        seen.clear()
        train_step(0, next(stream))
        _, batch = train_step()
        batch = look()
        for batch in stream: train_step(batch); break  # fmt: skip  # noqa: E701, E702
        assert [doing is Doing.INPUT for doing in seen] == [True, False, False, True, True, False]


def test_a_wait_for_prefetched_batches_is_at_the_loaders_line():
    has_begun, is_loaded = threading.Event(), threading.Lock()

    def loader():
        has_begun.set()
        yield is_loaded.acquire()

    def next_batch():
        return Prefetcher(loader(), lambda batch: batch, 1)()

    with is_loaded:
        (loop := threading.Thread(target=lambda: next_batch())).start()
        has_begun.wait()
        file, _, line = line_with("yield", loader).rpartition(":")
        expected = Doing.INPUT, (file, int(line), "loader"), True
        wait_until(lambda: look_at_thread(loop.ident, sys._current_frames()) == expected)
    loop.join()


def test_a_loop_that_is_a_generator_is_no_input():
    def train():
        assert tpunb.steps
        yield look_at(inspect.currentframe())[0]

    def batches():
        yield look_at(inspect.currentframe())[0]

    assert (next(train()), next(batches())) == (Doing.PYTHON, Doing.INPUT)


def test_a_trace_that_the_code_starts_takes_over_unharmed(tmp_path):
    x = put((8, 8), "data")

    def work():
        with jax.profiler.trace(tmp_path):
            (x @ x).block_until_ready()

    with pytest.raises(tpunb.TpunbError, match="started a trace of its own"):
        take(work)
    assert tpunb.read_profile(tmp_path).ops and take(lambda: x @ x).summary.ops


def test_a_kernel_for_a_tpu_is_the_same_wherever_it_is_written(numbered):
    from jax.experimental import pallas

    def lowered(file):
        exec(compile("def double(x, out):\n    out[...] = 2 * x[...]", file, "exec"), scope := {})
        shape = jax.ShapeDtypeStruct((8, 128), np.float32)
        call = jax.jit(pallas.pallas_call(scope["double"], out_shape=shape))
        return call.trace(shape).lower(lowering_platforms=("tpu",)).as_text()

    jax.config.update("jax_traceback_in_locations_limit", 10)
    assert lowered("/host0/train.py") == lowered("/host1/train.py")
