"""Retries and replays on one rank, with a real vault. A retry must end as the same cells do without a crash."""

import contextlib
import pickle
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

from tpunb import TpunbError
from tpunb.backends.jax import arrays, compiling, copying
from tpunb.backends.jax import settings as jax_settings
from tpunb.process import frames
from tpunb.protection.pinning.attempt import Attempt
from tpunb.protection.pinning.reading import Reads, reads_of_cell
from tpunb.protection.pinning.replayed import ReplayedVariables, give_latest
from tpunb.protocol.requests import Request
from tpunb.protocol.runs import series_of_pins
from tpunb.runtime import frame_variables
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.blobs import LocalBlobs
from tpunb.transport.door import Door
from tpunb.transport.identity import Identity
from tpunb.transport.serialization import pack, unpack

IMPORTS = "import threading, types, jax, jax.numpy as jnp, numpy as np\n"
ALONE = SimpleNamespace(tally=lambda value: {value: 0})
LARGE = "jnp.ones(300_000)"


class Crash(Exception):
    pass


@pytest.fixture(scope="module")
def store():
    return BlobStore("127.0.0.1", Identity.create())


@pytest.fixture(autouse=True)
def main_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


class Worker:
    """As much of a runtime as pinning uses. A new one stands for a restart, with its replay."""

    __module__ = "tpunb.tests"  # it stands for `tpunb` among the variables, which no search enters
    rank, hosts, ranks_on_machine, device_places, shown, follower = 0, (0,), 1, {}, None, None
    backend = SimpleNamespace(
        name="JAX", copying=copying, arrays=arrays, settings=jax_settings, randomness=None, lazy=None, trace_cache=None
    )
    backend.compiler, assignments = compiling, None

    def __init__(self, store, setup="", before=None):
        sys.modules["__main__"] = type(sys)("__main__")
        self.namespace, self.store, self.setup = vars(sys.modules["__main__"]), store, setup
        self.blobs = LocalBlobs(Door(store.open_door()), store.address)
        self.records, self.disk = (before.records, before.disk) if before else ([], {})
        self.told, self.latest = [], {}
        self.recorder, self.note = (
            SimpleNamespace(write=lambda entry: self.told.append(entry["text"])),
            self.told.append,
        )
        self.replayed = ReplayedVariables(self, lambda latest: self.latest.update(latest.changed))
        self.watchers, self.beside, self.crash_at = [self.replayed], {}, None
        self.namespace["tpunb"] = self
        self.cell(IMPORTS + setup, is_setup=True)

    def adopt(self, value):
        pass

    def cell(self, code, **options):
        request, watchers = Request("id", "", "", None, source=code, **options), list(self.watchers)
        for watcher in watchers:
            watcher.before_request(request, None)
        exec(compile(code, "<cell 1>", "exec"), self.namespace)
        for watcher in watchers:
            watcher.after_request(request, None, None)

    def paused_cell(self, code):
        stack = [frame for frame in frames.user_frames(sys._getframe()) if frame.f_globals is self.namespace]
        with frame_variables.shown_in(self.namespace, stack) as self.shown:
            self.cell(code)
        self.shown = None

    def steps(self, start, stop):
        for step in range(start, stop + 1):
            self.follower.reach_boundary((("<cell 2>", 1),), step, step == stop)
            for code in self.beside.get(step, ()):
                self.paused_cell(code)
            if step == self.crash_at:
                raise Crash
            self.follower.leave_boundary(step == stop)
            if step < stop:
                yield step

    def save(self, step, state):
        self.disk.update(step=step, state=pickle.dumps(state))

    def restore(self, state):
        state = pickle.loads(self.disk["state"]) if self.disk else state
        self.follower.note_restore(state, is_found=bool(self.disk))
        return state, self.disk.get("step", -1) + 1

    def train(self, code, beside=None, crash_at=None):
        self.beside, self.crash_at = beside or {}, crash_at
        attempt = Attempt(self, "run", lambda one: self.records.append(one.data), lambda: ALONE)
        reads = reads_of_cell(code, self.namespace)
        del self.namespace["tpunb"]
        if self.records:
            attempt.begin_retry(list(enumerate(self.records)), lambda: reads)
        else:
            attempt.begin_first(reads, self.replayed)
        self.namespace["tpunb"] = self
        with contextlib.suppress(Crash), attempt.following():
            exec(compile(code, "<cell 2>", "exec"), self.namespace)
        return self.namespace

    def restart(self, loses_machines=False):
        if loses_machines:
            self.store.vault.release(series_of_pins("run"))
        return Worker(self.store, self.setup, self)


def crashed(store, setup, cells, loop, loses_machines=False, **options):
    """The fresh worker after a run's crash."""
    first = Worker(store, setup)
    first.cell(cells)
    first.train(loop, **{"crash_at": 2} | options)
    return first.restart(loses_machines)


SUM = "total = 0\nfor step in tpunb.steps(0, 4):\n    total += {}"


@pytest.mark.parametrize(
    ("setup", "cells", "term", "expected"),
    [
        ("lr = 1.0", "lr = 0.25", "lr", 1),
        ("lr = 1.0\ndef rate(): return lr", "lr = 0.25", "rate()", 1),
        ("def rate(): return 9", "import math\ndef rate(): return math.floor(base)\nbase = 2.5", "rate()", 8),
        ("", "class Net:\n    def rate(self): return base\nbase = 3\nnets = [Net()]", "nets[0].rate()", 12),
        ("class Config: lr = 1", "Config.lr = 2", "Config.lr", 8),
        ("cfg = {'lr': 1}", "cfg['lr'] = 5", "cfg['lr']", 20),
        ("", "f = jax.jit(lambda a: a * k)\nk, w = 2, jnp.ones(3)", "float(f(w).sum())", 24),
        ("lock = threading.Lock()", "lock.locked()", "1 + lock.locked()", 4),
        ("f = jax.jit(lambda a: a * 2).lower(1.0).compile()", "f(1.0)", "float(f(1.0))", 8),
        ("import tqdm\nbar = tqdm.tqdm(total=9)", "bar.update()", "bar.update() and 0 or 1", 4),
        ("lr = 7", "del lr", "globals().get('lr', 1)", 4),
        ("", "np.random.seed(3)", "np.random.rand()", np.random.RandomState(3).rand(4).sum()),
        ("", "rng = np.random.default_rng(3)", "rng.random()", np.random.default_rng(3).random(4).sum()),
        ("", "a = [0]; b = {'a': a}", "a.append(1) or len(b['a'])", 2 + 3 + 4 + 5),
        ("a = [0]; b = {'a': a, 'w': jnp.ones(1)}", "b['w'] += 1", "a.append(1) or len(b['a'])", 2 + 3 + 4 + 5),
        (f"table = {LARGE}", "", "float(table.sum())", 1_200_000),
    ],
)
def test_what_a_run_reads_outlives_the_machines(store, setup, cells, term, expected):
    retry = crashed(store, setup, cells, SUM.format(term), loses_machines=True)
    assert retry.train(SUM.format(term))["total"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("setup", "cells", "term", "is_foreseen", "why"),
    [
        ("", "it = threading.Lock()", "it.locked()", True, "holds a lock"),
        ("it = (n for n in range(99))", "next(it)", "next(it)", True, "holds a generator"),
        (f"it = {LARGE}", "it = it + 1", "it[0]", True, "lost with the hosts' machines"),
        ("it = np.random.default_rng().random(300_000)", "", "it[0]", False, "not given it the same value"),
    ],
)
def test_a_retry_that_lacks_a_value_is_refused(store, setup, cells, term, is_foreseen, why):
    first = Worker(store, setup)
    first.cell(cells)
    first.train(SUM.format(term), crash_at=2)
    assert ["`it`" in text and "would be refused" in text for text in first.told] == [True] * is_foreseen
    with pytest.raises(TpunbError, match=f"retry is refused.*`it` .*{why}.*--setup"):
        first.restart(loses_machines=True).train(SUM.format(term))


def test_a_retry_logs_to_the_wandb_run_that_the_replay_has_made(store):
    pytest.importorskip("wandb")
    loop = SUM.format("run.log({'step': step}) or 1")
    retry = crashed(store, "import wandb\nrun = wandb.init(mode='disabled')", "run.log({'first': 1})", loop)
    replayed = retry.namespace["run"]
    assert retry.train(loop)["run"] is replayed and replayed.summary["step"] == 3


def test_what_a_run_changes_through_a_function_is_still_the_cells_variable(store):
    setup = "r = jax.new_ref(jnp.zeros(1))\ngrow = lambda r=r: r.__setitem__(0, r[0] + 1)"
    retry = crashed(store, setup, "grow()", SUM.format("grow() or 0"))
    assert retry.train(SUM.format("grow() or 0"))["r"][0] == 5


NNX = """
from flax import nnx
import functools
net = nnx.Dict(w=nnx.Param(jnp.ones(1)))
double = functools.partial(nnx.jit(lambda net: net["w"].__setitem__(..., net["w"][...] * 2)), net)
"""


@pytest.mark.parametrize(("setup", "cells"), [(NNX, ""), ("", NNX), (NNX, NNX)], ids=["set up", "ordinary", "both"])
def test_an_nnx_step_goes_on_training_the_cells_model(store, setup, cells):
    pytest.importorskip("flax")
    retry = crashed(store, setup, f"{cells}double()", SUM.format("double() or 0"))
    assert retry.train(SUM.format("double() or 0"))["net"]["w"][0] == 32


def test_a_function_from_the_notebook_reads_the_variables_that_it_has_not_brought():
    notebook = {"__name__": "__main__", "brought": 1}
    exec("def loop(): return brought + lr", notebook)
    loop = unpack(pack(notebook["loop"], "loop"), "loop")
    assert Reads().follow((), {"lr": 1, "brought": 2}, [loop]).names == {"lr"}


def test_a_stale_value_that_the_run_assigns_first_costs_no_retry_unless_it_is_read(store):
    loop = "for step in tpunb.steps(0, 4):\n    if step == {}: it = 5\n    last = it"
    assert crashed(store, "", "it = threading.Lock()", loop.format(0)).train(loop.format(0))["last"] == 5
    with pytest.raises(TpunbError, match="retry is refused.*`it`"):
        crashed(store, "it = 1", "it = threading.Lock()", loop.format(3)).train(loop.format(3))


RESUMING = """
state, start = tpunb.restore(state)
for step in tpunb.steps(start, 4):
    state = state | {"w": state["w"] + scale * state["lr"]}
    if step == saved: tpunb.save(step, state)
"""


@pytest.mark.parametrize("loses_machines", [False, True])
@pytest.mark.parametrize("saved", [0, None])
def test_lost_weights_serve_only_as_the_template_of_a_checkpoint(store, loses_machines, saved):
    cells = f"scale, saved, state = 2, {saved}, {{'w': 5 * {LARGE}, 'lr': 1}}"
    retry = crashed(store, f"state = {{'w': {LARGE}, 'lr': 9}}", cells, RESUMING, loses_machines)
    if loses_machines and saved is None:
        with pytest.raises(TpunbError, match="`state` .*lost .*restored no checkpoint"):
            retry.train(RESUMING)
        assert "state" not in retry.namespace
    else:
        np.testing.assert_array_equal(retry.train(RESUMING)["state"]["w"], 5 + 4 * 2)


STEERED = """
def main(w):
    boost, options = 1, cfg
    w, start = tpunb.restore(w)
    for step in tpunb.steps(start, 8):
        w = w + lr * boost * options["k"] * gain + offset()
        if step % 3 == 2: tpunb.save(step, w)
    return w
gain = jnp.float32(1)
final = main(first)
"""
STEERING = [
    "lr = 1",
    "lr = lr + 2",
    "boost = boost + 1",
    "cfg['k'] += 1",
    "w = w * 2",
    "w",
    "gain = gain + 1",
    "extra = 5\ndef offset(): return extra",
]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.integers(0, 8), st.lists(st.sampled_from(STEERING), max_size=2), max_size=4),
    st.lists(st.integers(0, 8), min_size=1, max_size=2).map(sorted),
)
def test_a_steered_run_ends_as_it_does_without_crashes(store, beside, crashes):
    def begin():
        worker = Worker(store, "lr, cfg, first = 9, {'k': 1}, jnp.zeros(2)\ndef offset(): return 0")
        worker.cell("lr = 1")
        return worker

    expected, worker, done = begin().train(STEERED, beside)["final"], begin(), -1
    for crash in [*dict.fromkeys(crashes), None]:
        worker.train(STEERED, {step: cells for step, cells in beside.items() if step > done}, crash)
        if crash is not None:
            worker, done = worker.restart(), crash
    np.testing.assert_array_equal(worker.namespace["final"], expected)


def test_an_assignment_outside_a_loop_of_steps_is_not_dropped_in_silence(store, capsys):
    first, code = Worker(store, "lr = 1"), "tpunb.cell('lr = 1')\ntpunb.cell(f'lr = {new}')\nlr"
    first.cell("new = 1")
    first.train(code)
    assert first.restart().train(code)["lr"] == 1 and not capsys.readouterr().err
    first = Worker(store, "lr, new = 1, 2")
    first.train(code)
    assert "may now be refused" in capsys.readouterr().err
    with pytest.raises(TpunbError, match="`lr` .it was assigned outside a tpunb.steps loop"):
        first.restart().train(code)


@contextlib.contextmanager
def own_process():
    """What is set inside it is lost, as it is with a worker."""
    options = dict(jax.config.values)
    try:
        with jax.set_mesh(None):
            yield
    finally:
        for name, value in options.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)


@pytest.mark.parametrize("step", [None, 1], ids=["before the run", "beside it"])
@pytest.mark.parametrize(
    ("cell", "term"),
    [
        ("jax.config.update('jax_enable_x64', True)", "jnp.zeros(()).itemsize == 8"),
        ("jax.config.update('jax_default_prng_impl', 'rbg')", "len(jax.random.PRNGKey(0)) == 4"),
        ("jax.set_mesh(jax.make_mesh((2,), ('data',)))", "jax.sharding.get_abstract_mesh().size == 2"),
    ],
)
def test_a_retry_has_the_settings_that_cells_made(store, cell, term, step):
    with own_process():
        retry = crashed(store, "", "" if step else cell, SUM.format(term), loses_machines=True, beside={step: [cell]})
    with own_process():
        assert retry.train(SUM.format(term))["total"] == 4 - (step or 0)


@pytest.mark.parametrize(
    "source", ["np.random", "np.random.RandomState()", "random.Random()", "np.random.default_rng(3)"]
)
def test_a_retry_skips_the_random_numbers_that_a_cell_has_drawn(store, source):
    cells = f"import random\nrng = {source}\ngetattr(rng, 'seed', int)(3)"
    loop = "drawn = (lambda own: (own.random() for _ in range(9)))(rng)\n" + SUM.format("next(drawn)")
    exec("import numpy as np\n" + cells, plain := {})
    first, _, *rest = (plain["rng"].random() for _ in range(5))
    retry = crashed(store, "", cells, loop, beside={1: ["rng.random()"]})
    assert retry.train(loop)["total"] == pytest.approx(first + sum(rest))


BATCHES = """
import os
batches, log = {}, open(os.devnull, "w")
holder = types.SimpleNamespace(it=batches, size=1)
def evaluate():
    for batch in holder.it: return batch
total = 0
for step, batch in zip(tpunb.steps(0, 4), batches):
    total += batch
"""


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("batches", ["(n for n in range(9))", "iter(range(9))"])
@pytest.mark.parametrize("cell", ["next(batches)", "next(holder.it)", "evaluate()"])
def test_a_retry_is_refused_once_a_cell_has_drawn_from_the_runs_iterator(store, capsys, batches, cell):
    loop, looks = BATCHES.format(batches), ["holder.size", "for n in [total]: print(n, file=log)"]
    assert crashed(store, "", "", loop, beside={1: looks}).train(loop)["total"] == 0 + 1 + 2 + 3
    assert not capsys.readouterr().err
    retry = crashed(store, "", "", loop, beside={1: [cell]})
    assert "may now be refused" in capsys.readouterr().err
    with pytest.raises(TpunbError, match="retry is refused.*`(batches|holder)` .*drawn from it.*iterator of their own"):
        retry.train(loop)


def test_what_a_loaders_thread_draws_during_a_cell_is_no_assignment(store):
    first, loop = Worker(store, "rng = np.random.default_rng(3)"), SUM.format("rng.random() + np.random.rand()")
    draw = lambda *_: (first.namespace["rng"].random(), np.random.rand())  # noqa: E731
    first.watchers.append(SimpleNamespace(before_request=lambda *_: None, after_request=draw))
    first.train(loop, beside={1: ["print(step)"]})
    assert len(first.records) == 1


@pytest.mark.parametrize("where", ["setup", "cells"])
def test_no_attempt_uses_a_trace_from_before_the_run(store, monkeypatch, where):
    monkeypatch.setattr(Worker.backend, "trace_cache", jax)
    code, loop = {where: "k = 1\nf = jax.jit(lambda: k)\nf()\n"}, SUM.format("int(f())")
    first = Worker(store, code.get("setup", ""))
    first.cell(code.get("cells", "") + "k = 2")
    assert first.train(loop)["total"] == first.restart().train(loop)["total"] == 8


MODEL = """
from flax import nnx
class Net(nnx.Module):
    def __init__(self): self.w = nnx.Param(jnp.ones(300_000))
net = Net()
evaluate = nnx.jit(lambda net: net.w[...].max())
grow = nnx.jit(lambda net: net.w.__setitem__(..., net.w[...] + 1))
"""


def test_evaluating_an_nnx_model_is_no_assignment(store):
    pytest.importorskip("flax")
    loop = SUM.format("grow(net) or 0")
    retry = crashed(store, MODEL, "", loop, loses_machines=True, beside={1: ["evaluate(net)"]})
    assert retry.train(loop)["net"].w[0] == 5 and not retry.told
    assert crashed(store, MODEL, "", loop, beside={1: ["grow(net)"]}).train(loop)["net"].w[0] == 6


def test_a_replay_gets_small_values_as_they_are_now_and_the_names_of_the_others(store):
    setup = f"""
lr, text, gone, same, w, table = 1.0, "a", 1, [1], {LARGE}, np.zeros(300_000)
cfg, small, tree = types.SimpleNamespace(lr=1), np.zeros(3), {{"w": jnp.ones(2)}}
holder = [threading.Lock(), cfg]
def f(): pass
"""
    first = Worker(store, setup)
    first.cell("alias, view, own = cfg, small[1:], 1; print(w, table, tree, same, holder); text = 'a'")
    assert not first.latest
    first.cell("lr /= 100; alias.lr = 2; view += 1; del gone; w += 1; tree['w'] += 1; table[7] = 1\ndef f(): 1")
    assert {name for name, value in first.latest.items() if value is None} == {"gone", "w", "tree", "table", "f"}
    second = first.restart()
    for name in ("lr", "cfg", "small"):
        give_latest(second, name, first.latest[name])
    assert eval("lr, holder[1].lr, small.tolist()", second.namespace) == (0.01, 2, [0, 1, 1])


def test_pins_share_their_memory_with_other_copies(store):
    store.vault.release(series_of_pins("run"))
    first = Worker(store)
    first.cell(f"w = {LARGE}")
    with contextlib.closing(first.blobs.open_vault("other")) as vault:
        data = np.ones(300_000, np.float32).view(np.uint8).data
        vault.put_piece(xxh3_128_hexdigest(data), data)
        first.train("w")
        assert [listing.nbytes for listing in vault.listings().values()] == [1_200_000, 0]
        vault.drop(None)
    assert float(first.restart().train("w")["w"].sum()) == 300_000
