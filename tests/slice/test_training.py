"""Runs on a live slice."""

import gc
import json
import shutil
from textwrap import indent
from unittest import mock

import psutil
import pytest

import tpunb
from tests.support.processes import ctrl_c, wait_until
from tests.support.slices import BLOCKS
from tpunb.client.runs import catalog, store
from tpunb.protocol.runs import ReadRunLog

SETUP = BLOCKS + "step_fn = jax.jit(lambda w, rate: (w + rate, w.mean()), donate_argnums=0)"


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
    tpu.run("""
slow = jax.jit(lambda a: jax.lax.fori_loop(0, 300, lambda _, m: jnp.tanh(m @ m), jnp.ones((256, 256)) * a.sum()).sum())
slow(x).block_until_ready();
""")
    tpu.train("tpunb.report(loss=(loss := slow(x)))\nwas_ready = loss.is_ready()")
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
    [
        ("loss=x", r"'loss' has shape \[8, 8\]"),
        ("host=1", "can't be called 'host'"),
        ("loss=[1]", "is a list"),
        ("a=10**400", "too large for a float"),
        ("step=10**30", "whole number up to"),
        ("z=np.clongdouble(1)", "one real number"),
        ("v=np.zeros((), 'i4,i4')", "one real number"),
    ],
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


EPOCHS = """
for epoch in range(50):
    for step in tpunb.steps(None if epoch == 2 else 3):
        tpunb.report(epoch=epoch, own=step)
        time.sleep(0.01)
    tpunb.report(ended=epoch)
"""


def stopped_in_epoch_2(tpu, code):
    run = tpu.train(code, background=True)
    wait_until(lambda: 2 in column(run, "epoch"))
    assert run.stop(wait=False).wait(60).state == "stopped"
    return run


def logged(run, kind):
    lines = map(json.loads, run.path.read_text().splitlines())
    return [entry for entry in lines if entry.get("type") == kind and entry.get("rank", 0) == 0]


@pytest.mark.parametrize(
    "code",
    [
        EPOCHS + "tpunb.report(saved=epoch)",
        f"def train():{indent(EPOCHS, '  ')}  with mesh:\n    tpunb.report(saved=epoch)\ntrain()",
        f"def train():\n  global epoch{indent(EPOCHS, '  ')}train()\ntpunb.report(saved=epoch)",
    ],
    ids=["cell", "function", "end of function"],
)
def test_steps_count_on_over_epochs_and_stop_breaks_out_of_them(tpu, code):
    run = stopped_in_epoch_2(tpu, code)
    for host in range(4):
        assert column(run, "ended", host) == [0, 1, 2] and column(run, "saved", host) == [2]
    assert [(row["step"], row["own"]) for row in run.metrics if "own" in row][:28:4] == [(n, n % 3) for n in range(7)]
    loops = [(entry["start"], entry["stop"], entry["round"]) for entry in logged(run, "loop")]
    assert loops == [(0, 3, 1), (3, 6, 2), (6, None, 3)] and not logged(run, "warning")
    timings = logged(run, "steps")
    assert [step for entry in timings for step in entry["step"]][:7] == list(range(7))
    assert all(len(entry["time"]) == len(entry["step"]) for entry in timings)


def test_stop_says_what_it_has_skipped(tpu):
    run = stopped_in_epoch_2(tpu, f"with mesh:{indent(EPOCHS, '  ')}tpunb.report(saved=epoch)")
    (warning,) = logged(run, "warning")
    assert "line 7: tpunb.report(saved=epoch)" in warning["text"] and not column(run, "saved")
    run = stopped_in_epoch_2(tpu, EPOCHS + "    for step in tpunb.steps(1): pass\ntpunb.report(saved=epoch)")
    (warning,) = logged(run, "warning")
    assert "skipped the steps() loop at" in warning["text"] and column(run, "saved") == [2]


def test_images_and_histograms_are_reported_without_a_launch(tpu):
    run = tpu.train("""
if host == 1: tpunb.report(alone=tpunb.Histogram(x))
tpunb.report(w={"all": tpunb.Histogram(x), "picture": np.zeros((2, 2, 3), np.uint8)})
""")
    parts = [row["w/all"] for row in run.metrics if "w/all" in row]
    assert sum(sum(part["histogram"]["counts"]) for part in parts) == 64 and all(part["is_part"] for part in parts)
    assert column(run, "w/picture")[0]["image"].startswith("iVBOR")
    with pytest.raises(tpunb.RemoteError, match="sharded across hosts"):
        tpu.train("tpunb.report(w=tpunb.Image(x))")
    with pytest.raises(tpunb.RemoteError, match=r"has shape \[8, 8\].*tpunb.Histogram\(\) or tpunb.Image"):
        tpu.train("tpunb.report(w=x)")


def test_memory_is_not_measured_while_the_weights_are_away(tpu):
    tpu.run("big = jnp.ones(2**20)")
    run = tpu.train("for step in tpunb.steps(1):\n    del big\n    time.sleep(1)\n    big = jnp.ones(2**20)")
    assert min(entry["bytes"] for entry in logged(run, "memory")) >= 2**22


def test_a_dropped_run_frees_its_result(tpu):
    def is_held():
        gc.collect()
        return any("handles" in name for name in tpu.memory().variables)

    wait_until(lambda: not is_held())
    run = tpu.train(lambda: __import__("jax").numpy.ones(2**20))
    assert is_held()
    del run
    wait_until(lambda: not is_held())


def test_runs_keep_their_own_logs_and_no_descriptors(tpu):
    controller = psutil.Process(tpu._session.controller_pid)
    before = controller.num_fds()
    runs = [tpu.train(f"tpunb.report(n={n})") for n in range(12)]
    assert controller.num_fds() < before + 6
    for n, run in enumerate(runs):
        log = tpu._session.remote.call(ReadRunLog(run._follower.id, 0))
        assert log.is_last and log.data == run.path.read_bytes().partition(b"\n")[2]
        assert {row["n"] for row in run.metrics} == {n}


def test_every_kind_of_numpy_number_can_be_reported(tpu):
    kinds = ["longdouble", "float16", "uint64", "int8", "bool"]
    run = tpu.train(
        f"tpunb.report({{kind: np.ones(1, kind)[0] for kind in {kinds}}}, array=np.ones(1, 'longdouble'), bf=jnp.bfloat16(1))"
    )
    assert [column(run, name, host=3) for name in (*kinds, "array", "bf")] == [[1]] * 7


def test_a_steps_iterator_goes_on_in_later_cells_also_after_an_interrupt(tpu):
    tpu.run("from itertools import islice\nit = tpunb.steps(10**9)\nfirst = list(islice(it, 3))")
    assert tpu.eval("first, list(islice(it, 2))") == [([0, 1, 2], [3, 4])] * 4
    with (
        pytest.raises(KeyboardInterrupt),
        ctrl_c(lambda: "looping" in tpunb.runs() and tpunb.runs()["looping"].metrics),
    ):
        tpu.train("for step in it: tpunb.report(n=step)", name="looping")
    assert column(tpunb.runs()["looping"], "n")[0] == 5 and tpu.eval("next(it) - step") == [1] * 4
    assert tpu.eval("__import__('signal').getsignal(15) == 0") == [True] * 4  # no notice is swallowed between cells


@pytest.mark.parametrize(
    "loop",
    [
        "for step, batch in zip(tpunb.steps(9), 'abcd'): pass",
        "for batch, step in zip('abcd', tpunb.steps(9)): pass",
        "def f():\n    for pair in tqdm(zip(tpunb.steps(9), 'abcd'), disable=True): tpunb.report(n=1)\nf()",
        "for step in islice(tpunb.steps(9), 4): pass",
        "for step in tpunb.steps(9):\n    if step == 3: break",
    ],
)
def test_only_the_steps_that_ran_are_counted(tpu, loop):
    run = tpu.train(f"from itertools import islice\nfrom tqdm import tqdm\n{loop}\ntpunb.report(after=1)")
    assert run.dashboard().figures.done == 4 and [row["step"] for row in run.metrics if "after" in row] == [3] * 4


def test_the_dashboard_keeps_up_with_a_flood_of_output(tpu):
    run = tpu.train(
        "for step in tpunb.steps(None):\n    if step < 30: print(*range(100 * step, 100 * step + 100), sep='\\n')\n    time.sleep(0.01)",
        background=True,
    )
    wait_until(lambda: repr(run.dashboard()).endswith("] 2999"))
    assert "left out" not in repr(run.dashboard())
    assert run.state == "running" and repr(run.stop().dashboard()).endswith("] 2999")


def test_a_background_run_stays_in_reach_whatever_happens_to_its_file_or_the_network(tpu, tmp_path, monkeypatch):
    monkeypatch.delenv("TPUNB_RUNS")
    monkeypatch.chdir(tmp_path)
    run = tpu.train("for step in tpunb.steps(None): tpunb.report(n=step); time.sleep(0.01)", background=True)
    wait_until(
        lambda: b'"metrics"' in run.path.read_bytes()
    )  # nothing has asked for it: the controller's news brought it
    with run._follower._copying:
        shutil.rmtree(tmp_path / ".tpunb")
    with monkeypatch.context() as outage:
        outage.setattr(tpu._session.remote, "call", mock.Mock(side_effect=tpunb.ConnectError("no network")))
        assert run.state == "out of reach"
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir("sub")
    assert catalog.find(None, running=True) is run and run.stop().state == "stopped"
    monkeypatch.chdir(tmp_path)
    assert column(tpunb.Run(*store.stored()[0]), "n", host=2) == list(range(tpu.pull("step") + 1))


def test_epochs_count_on_after_a_retry(tpu, tmp_path):
    code = f"""
checkpoints = tpunb.Checkpoints("{tmp_path}/epochs")
w, start = checkpoints.restore(x * 0)
for epoch in range(start, 5):
    for step in tpunb.steps(20):
        if (epoch, step, start, host) == (3, 10, 0, 1): os._exit(1)
        w = w + 1
        tpunb.report(w=w.mean())
    checkpoints.save(epoch, w)
    checkpoints.wait()
"""
    run = tpu.train(code, retries=1)
    assert logged(run, "attempt") and column(run, "step", 2) == list(range(100))
    assert column(run, "w", 2) == list(range(1, 101))
