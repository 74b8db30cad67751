"""Runs, host collectives and batches on a live slice."""

import gc
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest

import tpunb
from tests.support import ctrl_c, wait_until

SETUP = """
step_fn = jax.jit(lambda w, rate: (w + rate, w.mean()), donate_argnums=0)
# As on hardware: each host is a 2x2 block of the mesh, so two hosts share each row.
blocks = Mesh(np.array(jax.devices()).reshape(2, 2, 2, 2).transpose(0, 2, 1, 3).reshape(4, 4), ("data", "model"))
"""


@pytest.fixture(scope="module", autouse=True)
def setup(tpu):
    tpu.run(SETUP)


def column(run, name, host=0):
    return [row[name] for row in run.metrics if row["host"] == host and name in row]


def test_no_report_is_lost_and_the_state_stays_on_the_hosts(tpu):
    code = """
w, count = x * 0, put(np.int32(0))
bump = jax.jit(lambda n: n + 1, donate_argnums=0)
for step in tpunb.steps(5, 305):
    w, loss = step_fn(w, 1.0)
    count = bump(count)  # reported, and then donated
    tpunb.report(loss=loss, count=count, mine=host * step)
tpunb.report(note="done")
"""
    run = tpu.train(code, name="counting")
    assert run.state == "finished" and tpu.pull("w").mean() == 300
    for host in range(4):
        assert column(run, "loss", host) == list(range(300))
        assert column(run, "count", host) == list(range(1, 301))
        assert column(run, "mine", host) == [host * step for step in range(5, 305)]
    assert set(run.metrics[0]) == {"loss", "count", "mine", "step", "host", "rank", "time"}
    assert run.to_pandas().dropna(subset="note").step.tolist() == [304] * 4
    assert tpu.train("pass", name="counting").name == "counting-2"
    assert tpunb.runs()["counting"].metrics == run.metrics


def test_report_does_not_wait_for_the_device(tpu):
    tpu.train("""
slow = jax.jit(lambda a: jax.lax.fori_loop(0, 300, lambda _, m: jnp.tanh(m @ m), jnp.ones((256, 256)) * a.sum()).sum())
slow(x).block_until_ready()
tpunb.report(loss=(loss := slow(x)))
was_ready = loss.is_ready()
""")
    assert tpu.eval("was_ready") == [False] * 4


def test_functions_of_no_argument_and_of_one(tpu):
    def loop(config):
        for step in tpunb.steps(config["steps"]):
            tpunb.report({"twice": 2 * step})
        return {"host": tpunb.host_index()}

    run = tpu.train(loop, {"steps": 3})
    assert column(run, "twice", 2) == [0, 2, 4] and run.result == {"host": 0}
    assert column(tpu.train(lambda: [tpunb.report(n=n) for n in (7, 8)]), "step") == [0, 1]
    with pytest.raises(tpunb.TpunbError, match="takes 2 arguments"):
        tpu.train(lambda a, b: None)


@pytest.mark.parametrize(
    ("report", "message"),
    [("loss=x", r"'loss' has shape \[8, 8\]"), ("host=1", "can't be called 'host'"), ("loss=[1]", "is a list")],
)
def test_a_bad_report_fails_the_run_and_keeps_the_earlier_ones(tpu, report, message):
    with pytest.raises(tpunb.RemoteError, match=message):
        tpu.train(f"tpunb.report(fine=1)\ntpunb.report({report})", name=report)
    run = tpunb.runs()[report]
    assert run.state == "failed" and column(run, "fine") == [1]


def test_the_dashboard_flags_a_straggler_the_first_nan_and_compile_time(tpu):
    code = """
fresh = jax.jit(lambda a: a.sum() + 17)
for step in tpunb.steps(12):
    time.sleep(0.1 * (host == 2))
    fresh(x)
    tpunb.report(loss=float("nan") if step >= 7 and host == 1 else 1.0)
"""
    board = tpu.train(code, tokens_per_step=1000, flops_per_step=1e9).dashboard()
    assert board.figures.stragglers == [2] and board.figures.first_nan == (7, "loss became NaN")
    assert board.figures.compile_seconds > 0 and board.figures.step_seconds >= 0.1
    assert "tokens/s" in repr(board) and "peak" not in repr(board) and "<img" in board.html()


LOOP = """
w, rate, done, after = x * 0, 1.0, 0, False
for step in tpunb.steps(None):
    new, loss = step_fn(w, rate)
    time.sleep(0.003 * host)
    w, done = new, done + 1
    tpunb.report(loss=loss)
after = True
"""


@pytest.mark.parametrize("guard", [True, False])
def test_ctrl_c_stops_all_hosts_at_one_boundary(tpu, guard):
    name = f"interrupted {guard}"
    with pytest.raises(KeyboardInterrupt), ctrl_c(lambda: name in tpunb.runs() and tpunb.runs()[name].metrics):
        tpu.train(LOOP, name=name, guard=guard)
    (done,) = set(tpu.eval("done"))
    assert tpu.eval("float(w.mean()), after") == [(done, False)] * 4
    assert tpunb.runs()[name].state == "interrupted" and len(tpunb.runs()[name].metrics) == 4 * done


def test_cells_run_between_two_steps_of_a_background_run(tpu):
    run = tpu.train(LOOP, background=True)
    for _ in range(5):
        ((done, mean),) = set(tpu.eval("done, float(w.mean())"))
        assert done == mean
    with pytest.raises(tpunb.RemoteError):
        tpu.run("if host == 1: 1 / 0\nw.sum()")
    with pytest.raises(tpunb.DivergenceError):
        tpu.run("w.sum()", hosts=[0, 1])
    with pytest.raises(tpunb.TpunbError, match="still going"):
        tpu.train("pass")
    assert tpu.inspect("w").stats.std == 0 and tpu.status().running[0][0] == f"the run {run.name}"
    tpu.run("tpunb.report(loss=-1); rate, changed = 0.0, done")
    wait_until(lambda: tpu.pull("done > changed + 3"))
    assert run.stop().state == "stopped"
    ((done, changed),) = set(tpu.eval("done, changed"))
    assert tpu.eval("after") == [True] * 4
    assert column(run, "loss", 3) == [min(step, changed) for step in range(done)]


def test_a_run_without_steps_can_be_stopped_and_a_background_error_is_kept(tpu):
    assert tpu.train("time.sleep(600)", background=True).stop().state == "stopped"
    with pytest.raises(tpunb.DivergenceError, match="hosts 0-2: finished"):
        tpu.train("for step in tpunb.steps(2 + (host == 3)): pass", background=True).wait()


def test_stop_ends_a_loop_over_epochs(tpu):
    run = tpu.train("while True:\n    for step in tpunb.steps(5): tpunb.report(n=1)", background=True)
    wait_until(lambda: run.metrics)
    assert run.stop(wait=False).wait(60).state == "stopped"


def test_a_dropped_run_frees_its_result(tpu):
    tpu.train(lambda: __import__("jax").numpy.ones(2**20))
    wait_until(lambda: gc.collect() >= 0 and not any("handles" in name for name in tpu.memory().variables))


def test_host_collectives(tpu):
    tpu.run("""
tpunb.barrier()
sent = tpunb.broadcast((lambda: 42) if host == 2 else None, src=2)()
gathered = tpunb.all_gather({"host": host})
tree = {"n": host, "a": [np.array([host, -host], np.float32), jnp.bfloat16(host)]}
reduced = {op: tpunb.reduce(tree, op) for op in ("sum", "mean", "avg", "min", "max")}
""")
    assert tpu.eval("sent, gathered") == [(42, [{"host": host} for host in range(4)])] * 4
    assert tpu.eval("tpunb.reduce(2**62 + host)") == [2**64 + 6] * 4
    hosts = np.arange(4)
    for reduced in tpu.eval("reduced"):
        for op, got in reduced.items():
            expected = getattr(np, op.replace("avg", "mean"))
            assert got["n"] == got["a"][1] == expected(hosts)
            assert got["a"][0].tolist() == [expected(hosts), expected(-hosts)]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("if host: tpunb.barrier()", tpunb.DivergenceError, r"about to run tpunb.barrier\(\)"),
        ("tpunb.broadcast(1, src=host % 2)", tpunb.DivergenceError, "src=1"),
        ("tpunb.reduce(np.ones(1 + host))", tpunb.RemoteError, "needs one structure"),
        ("tpunb.reduce(1, 'median')", tpunb.RemoteError, "no reduction 'median'"),
        ("tpunb.reduce(np.ma.array([1, 2], mask=[0, 1]))", tpunb.RemoteError, "of type MaskedArray"),
        ("import pandas; tpunb.reduce({'s': pandas.Series([1])})", tpunb.RemoteError, r"value\['s'\], of type Series"),
        ("tpunb.reduce(x)", tpunb.RemoteError, "already global"),
    ],
)
def test_misused_collectives_fail_and_do_not_hang(tpu, code, error, message):
    with pytest.raises(error, match=message):
        tpu.run(code)


@pytest.mark.parametrize("mesh", ["mesh", "blocks"])
@pytest.mark.parametrize(("spec", "rows"), [("'data'", 3), ("('data', 'model')", 4), ("'model'", 2), ("", 1)])
def test_every_host_gives_distinct_rows_whatever_the_mesh(tpu, mesh, spec, rows):
    tpu.run(f"""
target = NamedSharding({mesh}, P({spec}))
local = ({{"ids": 100 * n + host * {rows} + np.arange({rows}), "ones": (np.ones(({rows}, 2)),)}} for n in range(3))
batches = list(tpunb.shard_batches(local, target))
assert all(leaf.sharding == target for leaf in jax.tree.leaves(batches))
""")
    assert [batch["ids"].tolist() for batch in tpu.pull("batches")] == [
        list(range(100 * n, 100 * n + 4 * rows)) for n in range(3)
    ]


def test_a_leaf_with_too_few_dimensions_is_named(tpu):
    with pytest.raises(tpunb.RemoteError, match=r"batch\['y'\] has the shape \[4\].*pytree of shardings"):
        tpu.run("next(tpunb.shard_batches([{'x': np.ones((4, 4)), 'y': np.ones(4)}], x.sharding))")


def test_uneven_hosts_stop_together(tpu, capsys):
    tpu.run("n = len([b.sum() for b in tpunb.shard_batches([np.ones((4, 4))] * (5 - (host == 2)), x.sharding)])")
    assert tpu.eval("n") == [4] * 4 and "Host 2 ran out of data after 4 batches" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ("[np.ones(3)]", r"3 rows on each of 4 hosts, and the global shape \[12\] doesn't divide"),
        ("[np.ones(4 if host else 8)]", r"differs between hosts: \[8\] on host 0 and \[4\] on host 1"),
        ("(np.ones(4 // (host != 1)) for _ in 'a')", "ZeroDivisionError"),
    ],
)
def test_bad_batches(tpu, batches, message):
    with pytest.raises(tpunb.RemoteError, match=message):
        tpu.run(f"list(tpunb.shard_batches({batches}, NamedSharding(blocks, P(('data', 'model')))))")


def test_datasets_are_split_for_any_number_of_epochs(tpu):
    def numbers():
        import ray.data

        return ray.data.range(103, override_num_blocks=5)

    code = """
first = next(iter(tpunb.dataset("train").iter_batches(batch_size=2)))  # an epoch that is left early
epochs = [[b["id"].tolist() for b in tpunb.dataset("train").iter_batches(batch_size=10, drop_last=True)] for _ in "ab"]
whole = sorted(row["id"] for row in tpunb.dataset("test").iter_rows())
"""
    run = tpu.train(code, datasets={"train": numbers, "test": numbers}, dataset_config=["train"])
    for epoch in zip(*tpu.eval("epochs")):
        assert np.shape(epoch) == (4, 2, 10) and len(np.unique(epoch)) == 80
    assert tpu.eval("whole") == [list(range(103))] * 4
    assert "23 of 103 rows are dropped" in repr(run.dashboard())


def test_the_transformers_losses_match_one_process(tpu):
    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks" / "04-training.ipynb", 4)
    model = next(cell.source for cell in notebook.cells if "class Transformer" in cell.source).partition("\n")[2]
    alone = {}
    exec(model.replace("np.array(jax.devices()).reshape(-1, 2)", "np.array(jax.devices()[:1]).reshape(1, 1)"), alone)
    expected = []
    for step in range(5):
        alone["state"], loss, _ = alone["train_step"](alone["state"], alone["rows_of"](step), alone["rate"])
        expected.append(float(loss))
    tpu.run(model.replace('Mesh(np.array(jax.devices()).reshape(-1, 2), ("data", "model"))', "blocks"))
    run = tpu.train("""
batches = batches_from(0)
for step in tpunb.steps(5):
    state, loss, _ = train_step(state, next(batches), rate)
    tpunb.report(loss=loss)
""")
    np.testing.assert_allclose(column(run, "loss", 1), expected, rtol=1e-4)


def test_runs_keep_their_own_logs_and_no_descriptors(tpu):
    controller = psutil.Process(tpu._session.controller_pid)
    before = controller.num_fds()
    runs = [tpu.train(f"tpunb.report(n={n})") for n in range(12)]
    assert controller.num_fds() < before + 6
    for n, run in enumerate(runs):
        assert tpu._session.remote.call("run_log", run._id, 0) == (run.path.read_bytes().partition(b"\n")[2], True)
        assert {row["n"] for row in run.metrics} == {n}
