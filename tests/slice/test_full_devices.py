"""Devices that run out of memory. Each test leaves them 2.5 MiB, of which the usual state takes 90%."""

import numpy as np
import pytest

import tpunb
from tpunb.ops.cells import Debug

SETUP = """
import collections
from tpunb.backends.jax.memory import simulated
KIB, rows = 1024, NamedSharding(mesh, P(("data", "model")))
real_capacity = jax.local_devices()[0].memory_stats()["bytes_limit"]
def used():
    return [device.memory_stats()["bytes_in_use"] for device in jax.local_devices()]
def leave(kib):
    tpunb.forget()
    simulated.set_capacity(max(used()) + kib * KIB)
def block(kib, first=0):
    "It takes this much of each device. Each device's row is filled with its own number."
    values = np.broadcast_to(np.arange(first, first + 16, dtype=np.float32)[:, None], (16, kib * 256))
    return jax.make_array_from_callback(values.shape, rows, lambda index: values[index])
Moments = collections.namedtuple("Moments", "mu count")
def make_state(first):
    return {"w": block(1536, first), "opt": (Moments(block(768, first), jnp.int32(first)),)}
add_in_place = jax.jit(lambda a: a + 1, donate_argnums=0)
"""
ROWS = np.arange(16)


@pytest.fixture(autouse=True)
def tight(tpu):
    tpu.run("leave(2560)")
    yield
    tpu.protect(off=True)
    tpu.run("simulated.set_capacity(real_capacity); tpunb.forget()")


def fails(tpu, cell, message):
    with pytest.raises(tpunb.RemoteError, match=message):
        tpu.run(cell)


def first_of(tpu, expr):
    """The `first` with which an array was made. All of its values are checked, and that it is on the devices."""
    values, kind = tpu.pull(f"{expr}, {expr}.sharding.memory_kind")
    assert kind == "device" and (values == values[0, 0] + ROWS[:, None]).all()
    return values[0, 0]


def test_what_counts_and_how_it_fails(tpu):
    before = tpu.eval("used()")
    tpu.run("""
a = block(1536)
views = jax.make_array_from_single_device_arrays(a.shape, rows, [shard.data for shard in a.addressable_shards])
away = [jax.device_put(s.data, s.data.sharding.with_memory_kind("pinned_host")) for s in a.addressable_shards]
""")
    assert (np.array(tpu.eval("used()")) - before == 1536 * 1024).all()
    allocation = (
        r"JaxRuntimeError: RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 1\.50M\. "
    )
    fails(tpu, "block(1536)", allocation + r"That was not possible\. There are \S+ free\.; \(\dx\dx0_HBM0\)")
    fails(tpu, "jax.device_put(away[0], views.addressable_data(0).sharding)", allocation)
    fails(tpu, "jax.device_put(a.addressable_data(0), may_alias=False)", allocation)
    tpu.run("del views; tpunb.forget()\nfor _ in range(3): a = add_in_place(a)")
    assert first_of(tpu, "a") == 3

    tpu.run("small = block(4); spread = jax.jit(lambda a, n: jnp.sort(jnp.tile(a, n))[:, 7::n], static_argnums=1)")
    fails(tpu, "spread(small, 300)", r"Error loading program 'jit__lambda': Attempting to reserve \S+M at the bottom")
    tpu.run("del a; spread(small, 300);")
    fails(tpu, "spread(small, 2**16)", r"Ran out of memory in memory space hbm\. Used \S+ of \S+ hbm\. Exceeded hbm")
    assert tpu.comms("spread(small, 2**16)") is not None  # which only looks


def test_one_host_that_runs_out_leaves_the_slice_usable(tpu):
    tpu.run("""
a = block(768)
total = jax.jit(lambda a: (a + 1, a[:, 0].sum()))
for _ in range(2): total(a)
if host == 2: hog = jax.device_put(np.ones(1536 * 256, np.float32), jax.local_devices()[1])
""")
    for cell in ("total(a)", "jax.jit(lambda a: a - a[0, 0])(a)"):  # along JAX's fast path, and as a first call
        fails(tpu, cell, r"(?is)host 2.*Attempting to allocate 768\.0K")
        assert tpu.eval("float(x.sum())") == [2016] * 4
    assert tpu.eval("(hog := None) or float(total(a)[1])") == [ROWS.sum()] * 4


def test_a_failed_cells_arrays_give_way_and_come_back(tpu):
    tpu.run("""
shared = block(128)
def work(fails, first):
    state, also = make_state(first), shared
    assert not fails
    return state
""")
    fails(tpu, "work(True, 5)", "AssertionError")
    tpu.run("state = work(False, 7)")
    assert first_of(tpu, "state['w']") == 7 and first_of(tpu, "shared") == 0

    def ask_debugger(command):
        tpu._session.run(Debug(None), (0,))
        return tpu._session.run(Debug(command), (0,))[0].text.strip()

    look = "p float(np.asarray(state['w'].addressable_data(0))[0, -1]), state['w'].sharding.memory_kind, also is shared"
    assert ask_debugger(look) == "(5.0, 'pinned_host', True)"
    tpu.run("del state")
    assert ask_debugger(look) == "(5.0, 'device', True)"
    tpu.run("state = work(False, 8)")  # while the debugger is open


def test_the_only_copy_of_donated_weights_outlasts_a_cell_that_needs_their_room(tpu, capsys):
    tpu.run("""
w = block(2304)
def train(w):
    for _ in range(3):
        w = add_in_place(w)
    raise ValueError
""")
    fails(tpu, "w = train(w)", r"w = tpunb.kept\(\)\['train'\]\['w'\]")
    tpu.run("other = block(2304)")
    tpu.run("w = tpunb.kept()['train']['w']\ntpunb.forget()")
    assert "wait in the host's memory" in capsys.readouterr().err
    tpu.run("del other\nw = add_in_place(w)")
    assert first_of(tpu, "w") == 4


def test_a_failed_runs_variables_leave_room_for_the_mended_run(tpu):
    loop = "def train():\n    weights = block(2304)\n    assert {}\ntrain()"
    with pytest.raises(tpunb.RemoteError, match="AssertionError"):
        tpu.train(loop.format(False))
    tpu.train(loop.format(True))


def test_views_pulls_copies_and_undo_on_devices_that_are_nearly_full(tpu):
    tpu.run("state = make_state(1)")
    assert tpu.inspect("state['w']").stats.max == 16
    assert tpu.inspect("state") and tpu.sharding("state") and "state" in tpu.memory().variables
    assert (tpu.ref("state['w']")[:, 1:] == 1 + ROWS[:, None]).all()
    tpu.protect("state")
    tpu.run("del state; state = make_state(2)")
    tpu.undo("state")
    assert first_of(tpu, "state['w']") == first_of(tpu, "state['opt'][0].mu") == 1


@pytest.mark.parametrize("is_model", [False, True])
def test_an_undo_that_one_host_has_no_room_for_changes_nothing(tpu, is_model):
    leaves = "jax.tree.leaves(state)"
    if is_model:  # which is filled in place
        pytest.importorskip("flax")
        tpu.run("from flax import nnx; alias = state = nnx.List(nnx.Param(block(1152)) for _ in range(2))")
    else:
        tpu.run("state = [block(1152), block(1152)]")
    tpu.protect("state")
    step = "jax.tree.map(add_in_place, {})"
    tpu.run(f"nnx.update(state, {step.format('nnx.state(state)')})" if is_model else f"state = {step.format('state')}")
    tpu.run(f"if host == 1: hog = {leaves}[1]")
    with pytest.raises(tpunb.TpunbError, match=r"not restored, as .*RESOURCE_EXHAUSTED"):
        tpu.undo("state")
    assert [first_of(tpu, f"{leaves}[{n}]") for n in (0, 1)] == [1, 1]
    tpu.run("hog = None")
    tpu.undo("state")
    assert [first_of(tpu, f"{leaves}[{n}]") for n in (0, 1)] == [0, 0]
    assert not is_model or tpu.pull("alias is state")


def test_checkpoints_are_restored_on_devices_that_are_nearly_full(tpu, tmp_path):
    tpu.run(f"""
checkpoints = tpunb.Checkpoints("{tmp_path}", every=100, memory_every=2)
checkpoints.save(0, make_state(1), force=True)
checkpoints.wait()
checkpoints.save(1, make_state(2))
checkpoints.wait()
def resume(step):
    state = make_state(9)
    state, _ = checkpoints.restore(state, step)
    return state
""")
    for step in (0, 1):  # from the disk, and from memory
        tpu.run(f"state = None; state = resume({step})")
        assert first_of(tpu, "state['w']") == first_of(tpu, "state['opt'][0].mu") == step + 1
    tpu.run("state, _ = checkpoints.restore(state, 0)")
    assert first_of(tpu, "state['w']") == 1

    tpu.run("state['more'] = x")
    fails(tpu, "state, _ = checkpoints.restore(state, 1)", "doesn't match")
    assert first_of(tpu, "state['w']") == first_of(tpu, "state['opt'][0].mu") == 1


def test_replicated_arrays_are_saved_from_devices_that_are_nearly_full(tpu, tmp_path):
    tpu.run(f"""
checkpoints = tpunb.Checkpoints("{tmp_path}")
w = put(np.repeat(np.arange(4, dtype=np.float32)[:, None], 2304 * 256, 1), "model")
checkpoints.save(0, w)
w, _ = checkpoints.restore(w)
""")
    assert (tpu.pull("w") == ROWS[:4, None]).all()
