"""Threads, barriers and callbacks: no host waits alone for ever, and the user's first error stays the headline."""

import time

import pytest

import tpunb

SETUP = """
from concurrent.futures import ThreadPoolExecutor
from jax._src.distributed import global_state
from jax.experimental import io_callback
import uuid
total, service, fresh = jax.jit(jnp.sum), global_state.client, tpunb.broadcast(uuid.uuid4().hex)
def after(seconds, value):
    time.sleep(seconds)
    return float(total(value))
"""


@pytest.fixture(autouse=True)
def the_next_collective_is_right(tpu):
    yield
    assert tpu.eval("float(y.sum()), float(x.max())") == [(201600.0, 63.0)] * 4


def error_of(tpu, code, kind=tpunb.DivergenceError):
    with pytest.raises(kind) as caught:
        tpu.run(code)
    return str(caught.value)


@pytest.mark.parametrize(("pair", "sums"), [("x, y", [2016.0, 201600.0]), ("x * 2, x * 3", [4032.0, 6048.0])])
def test_threads_in_opposite_orders_get_the_right_sums(tpu, pair, sums):
    tpu.run(f"""
a, b = {pair}
with ThreadPoolExecutor(2) as pool:
    futures = [pool.submit(after, 0.2 * (host % 2), a), pool.submit(after, 0.2 * (1 - host % 2), b)]
""")
    assert tpu.eval("[future.result() for future in futures]") == [sums] * 4


def test_many_threads_and_the_cell_itself_launch_at_once(tpu):
    tpu.run("""
arrays = [x * n for n in range(40)]
with ThreadPoolExecutor(40) as pool:
    futures = [pool.submit(after, np.random.default_rng([host, n]).uniform(0, 0.3), a) for n, a in enumerate(arrays)]
    own = [float(y.max()) for _ in range(40)]
""")
    assert (
        tpu.eval("[future.result() for future in futures], own")
        == [([2016.0 * n for n in range(40)], [6300.0] * 40)] * 4
    )


def test_a_slow_thread_is_waited_for(tpu):
    tpu.run("with ThreadPoolExecutor(1) as pool: s = pool.submit(after, 3 * (host == 1), x).result()")
    assert tpu.eval("s") == [2016.0] * 4


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("if host == 0: ThreadPoolExecutor(1).submit(total, x).result()", "no thread on some other host"),
        ("ThreadPoolExecutor(1).submit(total, y if host else x).result()", "is not the same array"),
        ("t = threading.Thread(target=lambda: host or total(x)); t.start(); t.join(); y.sum()", "no thread on some"),
    ],
)
def test_a_launch_that_no_other_thread_joins_is_refused(tpu, code, words):
    assert words in error_of(tpu, code)


def test_a_thread_that_outlives_its_cell_is_waited_for(tpu):
    tpu.run("future = ThreadPoolExecutor(1).submit(after, 3 * (host == 1), x)")
    time.sleep(2.8)  # with no cell running
    assert tpu.eval("future.result()") == [2016.0] * 4


def test_two_threads_that_build_their_own_arrays_are_refused(tpu):
    code = """
def work(n):
    time.sleep(0.2 * ((n + host) % 2))
    return float(total(put(np.full(8, n, np.float32), "data")))
with ThreadPoolExecutor(2) as pool: sums = list(pool.map(work, [1, 2]))
"""
    assert "can't tell such arrays apart" in error_of(tpu, code, tpunb.RemoteError)


def test_a_barrier_that_one_host_enters_alone_is_refused(tpu):
    report = error_of(tpu, "if host == 0: service.wait_at_barrier(fresh + 'save', 600_000)")
    assert "host 0: about to wait for the barrier" in report and "hosts 1-3: finished the cell" in report


def test_hosts_may_reach_a_barrier_from_different_lines(tpu):
    tpu.run("""
if host == 0:
    service.key_value_set(fresh, "saved")
    service.wait_at_barrier(fresh + "both", 60_000)
else:
    service.wait_at_barrier(fresh + "both", 60_000)
got = service.blocking_key_value_get(fresh, 60_000)
""")
    assert tpu.eval("got") == ["saved"] * 4


CALLBACK = """
def read(part):
    if host == 1: raise OSError("no such shard")
    return part
def each(part): return io_callback(read, jax.ShapeDtypeStruct(part.shape, part.dtype), part)
spec = x.sharding.spec
step = jax.jit(lambda a: jax.shard_map(each, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(a).sum())
s = None
"""


def test_a_failed_callback_is_the_headline_and_no_host_gets_a_result(tpu):
    tpu.run(CALLBACK)
    message = error_of(tpu, "s = step(x)\nfloat(y.sum())", tpunb.RemoteError)
    assert message.startswith("OSError: no such shard") and "[host 1]" in message
    assert tpu.eval("s") == [None] * 4


def test_a_failed_callback_without_results_fails_the_cell(tpu):
    tpu.run(
        "def log(value): raise OSError('disk full')\nstep = jax.jit(lambda a: (io_callback(log, None, a.sum()), a.max()))"
    )
    assert error_of(tpu, "float(step(x)[1]); jax.effects_barrier()", tpunb.RemoteError).startswith("OSError: disk full")


@pytest.mark.parametrize("handler", ["finally", "except OSError"])
def test_an_error_stays_the_headline_when_its_handler_is_refused(tpu, handler):
    code = f"try:\n    if host == 2: raise OSError('bad shard')\n    x.sum()\n{handler}:\n    y.max()"
    message = error_of(tpu, code, tpunb.RemoteError)
    assert message.startswith("OSError: bad shard") and "[host 2]" in message


def test_an_error_is_not_hidden_by_a_later_crash(tpu):
    code = "if host == 1: raise OSError('bad shard')\ntime.sleep(0.5)\nif host == 0: os._exit(3)"
    assert "OSError: bad shard" in error_of(tpu, code, tpunb.HostLostError)
    tpu.restart(replay=True)


def test_an_error_ends_the_other_hosts_loops_that_have_no_collective(tpu):
    code = "w = x + 0\nif host == 1: raise OSError('bad shard')\nwhile True:\n    w = (w + 1).block_until_ready()"
    assert "differs" not in error_of(tpu, code, tpunb.RemoteError)
    assert tpu.pull("w").tolist() == tpu.pull("x").tolist()
