"""Which program is the step, what `--track` records, and `report_steps`, in one real JAX process."""

import textwrap
from types import SimpleNamespace

import pytest

from tests.support.loops import COMMON, KINDS, LoneRank, loop_of, losses
from tpunb.model.errors import TpunbError
from tpunb.run_log import history
from tpunb.run_log.snapshot import Snapshot
from tpunb.training.tracking.paths import parse_all
from tpunb.views.runs.dashboard import Dashboard

HEADER = {"name": "run", "time": 0, "slice": "v5e-4", "simulated": True, "ranks": 1, "peak_flops": 0}
JIT = COMMON + "step = jax.jit(descend, donate_argnums=0)\n"


@pytest.fixture(scope="module")
def rank():
    rank = LoneRank()
    with rank.process:
        yield rank


@pytest.fixture
def run(rank):
    def run(code, *track, fails=False, **options):
        log, loaded = rank.run(code, track, **options), history.History(HEADER)
        assert bool(rank.end["error"]) == fails, rank.end["error"]
        for entry in [*log, {"type": "end", "state": "finished", "time": 0}]:
            loaded.add(entry)
        curves = {name: {} for name in loaded.metrics}
        for row in history.rows(log):
            for name in curves.keys() & row.keys():
                assert row["step"] not in curves[name]
                curves[name][row["step"]] = row[name]
        board = Dashboard(Snapshot.of(loaded, "finished"), None)
        return SimpleNamespace(figures=board.figures, text=board.text(), curves=curves, **rank.end)

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_step_is_counted_and_tracked_among_evaluations(run, kind):
    if kind == "nnx":
        pytest.importorskip("flax")
    evaluations = f"for _ in range(3):\n    held_out = {KINDS[kind][2]}"
    made = run(loop_of(kind, "range(6)", before=evaluations, after=evaluations), "loss", "i")
    assert (made.figures.done, made.figures.timed_steps) == (6, 6) and made.figures.step_seconds
    assert made.curves == {"loss": losses(6), "i": {step: step for step in range(6)}}


@pytest.mark.parametrize(
    "other",
    [
        "images = jax.jit(lambda w, x: x * w[0])(w, np.ones(9999, np.float32))",  # an autoencoder's evaluation
        "images = augment(np.ones(9999, np.float32))",
        "total = count(w, np.float32(0))",
        "average = smooth(w, w)",
    ],
)
def test_no_other_program_that_gives_back_what_it_takes_is_the_step(run, other):
    others = f"for loss in 7.0, 8.0, 9.0:\n    {other}"
    programs = """
augment, count = jax.jit(lambda x: x + 1), jax.jit(lambda w, total: total + w.sum())
smooth = jax.jit(lambda old, new: 0.9 * old + 0.1 * new)
"""
    made = run(loop_of("jit", "range(5)", before=programs + others, after=f"for _ in 1, 2:\n    {other}"), "loss")
    assert made.figures.done == 5 and made.curves == {"loss": losses(5)}


def test_an_update_after_several_gradients_is_the_step(run):
    code = loop_of("two programs", "range(5)").replace("loss, g = ", "for _ in range(3): loss, g = ")
    made = run(code.replace("; w = update", "\n    w = update"), "loss")
    assert made.figures.done == 5 and made.curves == {"loss": losses(5)}


@pytest.mark.parametrize(
    ("size", "lengths"), [(8, (25, 4)), (64, (25, 30)), (512, (25, 4)), (512, (25, 25, 3, 3)), (8, (2, 30))]
)
def test_the_count_goes_on_through_later_phases_with_steps_of_their_own(run, size, lengths):
    code = f"""{JIT}
tune, other = jax.jit(lambda w: descend(w)), ones({size})
for phase, length in enumerate({lengths}):
    for i in range(length):
        if phase % 2: other, loss = tune(other)
        else: w, loss = step(w)
"""
    made = run(code, "i")
    assert made.figures.done == made.figures.timed_steps == sum(lengths)
    assert made.curves["i"] == dict(enumerate(i for length in lengths for i in range(length)))


def test_a_second_learner_in_each_round_adds_no_steps(run):
    critic = "tune, other = jax.jit(lambda w: descend(w)), ones(8)"
    made = run(loop_of("jit", "range(25)", before=critic, after="for _ in range(5): other, _ = tune(other)"), "loss")
    assert made.figures.done == 25 and made.curves == {"loss": losses(25)}


def test_a_loop_that_trains_nothing_has_steps_too(run):
    made = run(COMMON + "for i in range(50): evaluate(w)", "i")
    assert made.figures.done == 50 and made.curves == {"i": {step: step for step in range(50)}}


def test_the_step_time_leaves_out_evaluations(run):
    figures = run(loop_of("jit", "range(6)", after="evaluate(w); time.sleep(0.03); evaluate(w)")).figures
    assert figures.pace.mean - figures.step_seconds > 0.025 and figures.pace.has_evaluations


LOOPS = {
    "break": "for i in range(99):\n    w, loss = step(w)\n    if i == 4: break\nloss = -1",
    "while": "i = 0\nwhile i < 5:\n    w, loss = step(w)\n    i += 1\nloss = -1",
    "continue": "for i in range(5):\n    w, value = step(w)\n    loss = value\n    if i % 2: continue\n    i += 1",
    "derived": "for i in range(5):\n    w, loss = step(w)\n    loss = 2 * loss\n    loss = float(loss) / 2",
    "epochs": "for size in 2, 3:\n    for i in range(size):\n        w, loss = step(w)\n    loss = -1",
    "evaluation": "for i in range(5):\n    w, loss = step(w)\n    if i > 1: loss = evaluate(w)",
    "helper": "def once(w):\n    w, loss = step(w)\n    return w\nloss = -1\nfor i in range(5):\n    w = once(w)",
    "generator": "def fit(w):\n    for _ in range(5):\n        w, loss = step(w)\n        yield\nfor _ in fit(w): pass",
    "reduce": "def once(w, _):\n    w, loss = step(w)\n    return w\nfunctools.reduce(once, range(5), w)",
    "warm-up": "w, loss = step(w)\nfor i in range(4):\n    w, loss = step(w)",
    "steps": "for i in tpunb.steps(5):\n    w, loss = step(w)",
    "steps with break": "for i in tpunb.steps(9):\n    w, loss = step(w)\n    if i == 4: break\nloss = -1",
    "steps with helper": "def once(w):\n    w, loss = step(w)\n    return w\nfor i in tpunb.steps(5):\n    w = once(w)",
    "steps without jit": "for i in tpunb.steps(5):\n    loss = 4.0 ** -i",
}


@pytest.mark.parametrize("is_in_function", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_step_has_its_own_value_in_any_shape_of_loop(run, loop, is_in_function):
    code = f"def main(w):\n{textwrap.indent(LOOPS[loop], '    ')}\nmain(w)" if is_in_function else LOOPS[loop]
    assert run(JIT + code, "loss").curves == {"loss": losses(5)}


def test_parts_of_variables_in_a_librarys_frame_are_tracked_though_they_are_donated(run):
    library = """
import collections, jax
State = collections.namedtuple("State", "w step")
def fit(descend, w):
    @jax.jit(donate_argnums=0)
    def step(state):
        w, loss = descend(state.w)
        return State(w, state.step + 1), {"loss": loss, "each": w}
    state, history = State(w, 0), []
    for _ in range(4):
        state, metrics = step(state)
        history.append(metrics)
"""
    code = f"{COMMON}exec(compile({library!r}, '/site-packages/fitting.py', 'exec'))\nfit(descend, w)"
    made = run(code, "state.step", "metrics[loss]", 'history[-1]["each"][63]')
    assert made.curves == {
        "state.step": {step: step + 1 for step in range(4)},
        "metrics['loss']": losses(4),
        "history[-1]['each'][63]": {step: 0.5 ** (step + 1) for step in range(4)},
    }
    assert """    --track "metrics['loss']" --track state.step\n""" in run(code).text


def test_a_step_that_failed_before_its_value_was_assigned_has_none(run):
    code = JIT + "for i in range(9):\n    w, value = step(w)\n    assert i < 3\n    loss = value"
    assert run(code, "loss", "value", fails=True).curves == {"loss": losses(3), "value": losses(4)}


def test_a_name_that_records_nothing_is_warned_of_until_it_does(run):
    code = loop_of("jit", "range(6)", after="if i == 5: late = 1.0")
    text = run(code, "los", "w", "step", "late").text
    assert "--track los records nothing. The loop had no such variable. These would work: loss." in text
    assert "--track w records nothing. It must be one number. It has shape [64]. These would work: loss." in text
    assert "--track step records nothing. It must be one number. It is a Pjit" in text and "--track late" not in text


@pytest.mark.parametrize("name", ["", "a b", "loss, rate", "f(x)", "a[", "a..b", 3])
def test_only_a_variable_or_its_part_can_be_tracked(name):
    with pytest.raises(TpunbError, match="Can't track .*such as loss, state.step"):
        parse_all([name])


def test_only_a_run_without_metrics_is_offered_some(run):
    assert (
        "no metrics. To draw the loop's own variables, start it with:\n    --track loss\n"
        in run(loop_of("jit", "range(4)", before="rate = 0.1")).text
    )
    assert '--track "losses[0]"' in run(loop_of("pmap", "range(4)")).text
    assert "--track" not in run(loop_of("jit", "range(9)", after="if i == 8: tpunb.report(late=1)")).text
    assert "so --stop-on-nan had nothing to watch. Print the loss" in run(JIT + "step(w)", stops_on_nan=True).text


SCAN = COMMON + "scan = jax.jit(lambda w, n: jax.lax.scan(lambda w, _: descend(w), w, length=n), static_argnums=1)\n"
CALLBACK = """
def body(w, i):
    w, loss = descend(w)
    jax.debug.callback(tpunb.report_steps, i, loss=loss)
    return w, None
jax.jit(lambda w: jax.lax.scan(body, w, jnp.arange(12)))(np.ones(4))
"""


@pytest.mark.parametrize(
    "code",
    [
        "tpunb.report_steps(0, loss=scan(w, 12)[1])",
        "for first in 0, 4, 8:\n    w, losses = scan(w, 4)\n    tpunb.report_steps(jnp.int32(first), loss=losses)",
        "for n in tpunb.steps(3):\n    w, losses = scan(w, 4)\n    tpunb.report_steps(4 * n, {'loss': list(losses)})",
        "tpunb.report_steps(0, loss=jax.device_put(scan(w, 12)[1].astype('bfloat16'), w.sharding))",
        CALLBACK,
    ],
)
def test_a_vector_counts_as_that_many_steps(run, code):
    made = run(SCAN + code)
    assert made.curves == {"loss": losses(12)} and made.text.splitlines()[1].startswith("12 steps in ")
    assert made.figures.timed_steps == 12


def test_the_steps_of_a_vector_share_its_time_without_what_came_before(run):
    code = """
time.sleep(0.5)
began = time.perf_counter()
for first in 0, 10:
    w, losses = scan(w, 10)
    time.sleep(0.1)
    tpunb.report_steps(first, loss=losses)
    tpunb.report_steps(first, again=losses)
result = time.perf_counter() - began
"""
    made = run(SCAN + code, "first")
    assert 0.009 < made.figures.pace.mean < made.result / 19 and made.figures.timed_steps == 20
    assert made.curves == {"loss": losses(20), "again": losses(20), "first": {9: 0, 19: 10}}


def test_the_first_nan_is_told_with_its_own_step(run):
    assert run(SCAN + "tpunb.report_steps(30, loss=jnp.sqrt(9.5 - jnp.arange(20)))", stops_on_nan=True).nans == [
        (40, "loss")
    ]
    code = loop_of("jit", "range(6)", after="root = jnp.sqrt(2.5 - i)")
    assert run(code, "root", stops_on_nan=True).nans == [(3, "root")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("(0.5, loss=[1])", "must be a whole number, not 0.5"),
        ("(0, [1, 2])", "needs a name for each vector"),
        ("(0)", "it was given none"),
        ("(0, a=[1], b=[1, 2])", "a has 1, b has 2"),
        ("(0, loss=np.ones((2, 3)))", "'loss' has shape [2, 3]"),
        ("(0, loss=['a'])", "Give a vector of real numbers"),
        ("(0, loss=[[1], [1, 2]])", "Give a vector of real numbers"),
        ("(0, step=[1])", "can't be called 'step'"),
        ("; jax.jit(lambda w: tpunb.report_steps(0, loss=w))(w)", "use jax.debug.callback"),
    ],
)
def test_bad_vectors_are_refused(run, call, message):
    assert message in run(f"{COMMON}tpunb.report_steps{call}", fails=True).error
