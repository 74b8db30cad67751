"""Copies in one process, with a real vault: what comes back, and which versions count."""

import collections
import functools
import gc
import threading
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.layout import Format, Layout

from tests.support.cgroups import fake_container
from tests.unit.protection.workers import ALONE, Worker, put
from tpunb import TpunbError
from tpunb.backends.jax import copying
from tpunb.process.machine import growth
from tpunb.protection import series
from tpunb.protection.likeness import likeness
from tpunb.protection.nans import has_nan
from tpunb.protection.series import Entry, Series
from tpunb.protection.snapshots import essence_of, take_apart
from tpunb.protection.variables.protector import keep_one_to_go_back_to
from tpunb.transport.vault import Version, VersionId


def test_every_kind_of_leaf_comes_back_as_it_was(store):
    shared = put(np.arange(16.0, dtype=np.float32).reshape(4, 4), "data")
    with jax.enable_x64(True):
        wide = jnp.asarray(1 / 3, jnp.float64)
    arrays = {
        "tied": shared,
        "bf16": put(np.array([np.nan, -0.0, 1, np.inf], ml_dtypes.bfloat16), ("data", "model")),
        "int4": jnp.arange(-3, 3, dtype=jnp.int4),
        "weak": jnp.asarray(2.0),
        "empty": put(np.zeros((0, 4), bool), None, "model"),
        "offloaded": jax.device_put(shared, shared.sharding.with_memory_kind("pinned_host")),
        "wide": wide,
    }
    keys = put(jax.random.split(jax.random.key(1, impl="rbg"), 4), "data")
    value = arrays | {"again": shared, "keys": keys, "numpy": np.arange(5), "plain": {1: ("a", None, {2})}}
    first = Worker(store)
    first.copy(value, overlaps=True)
    first.versions()
    back = Worker(store).restore()
    for name, array in arrays.items():
        assert np.asarray(back[name]).tobytes() == np.asarray(array).tobytes(), name
        assert (back[name].aval, back[name].sharding, back[name].committed) == (array.aval, array.sharding, array.committed)  # fmt: skip
    assert back["again"] is back["tied"] and back["plain"] == value["plain"] and back["numpy"].tolist() == [0, 1, 2, 3, 4]  # fmt: skip
    assert (back["keys"] == keys).all() and back["keys"].sharding == keys.sharding and back["numpy"].flags.writeable


def test_replicas_and_unchanged_arrays_are_held_and_read_once(store, monkeypatch):
    worker, frozen = Worker(store), put(np.random.default_rng(0).random(250_000, np.float32))
    worker.copy([frozen, put(np.zeros(4))])
    worker.versions()
    reads, read = [], copying._read
    monkeypatch.setattr(copying, "_read", lambda shard: reads.append(shard.size) or read(shard))
    worker.copy([frozen, put(np.ones(4))])
    assert len(worker.versions()) == 2 and reads == [4]
    assert 10**6 < store.vault.listings()[""].nbytes < 10**6 + 10_000


def test_a_copy_that_overlaps_is_safe_from_donation_and_from_changes_in_place(store, monkeypatch):
    may_send, send = threading.Event(), Series._send_part
    monkeypatch.setattr(Series, "_send_part", lambda *args: may_send.wait() and send(*args))
    worker, weights, counts = Worker(store), put(np.zeros(1 << 16, np.float32), "data") + 1, np.zeros(1000)
    worker.copy((weights, counts), overlaps=True)
    jax.jit(lambda x: x + 1, donate_argnums=0)(weights).block_until_ready()
    counts += 1
    may_send.set()
    assert weights.is_deleted() and [np.unique(part).tolist() for part in worker.restore()] == [[1], [0]]


@pytest.fixture
def pinned(monkeypatch):
    """Has an entry for each copy that goes through pinned memory."""
    copies, pin = [], copying.in_pinned_memory
    monkeypatch.setattr(copying, "in_pinned_memory", lambda found: copies.append(len(found)) or pin(found))
    monkeypatch.setattr(copying, "_pinned_growth", growth.GrowthWatch())
    return copies


def copy_and_donate(worker, number):
    """Copies 1 MB, as a loop does, and returns the distinct values that come back."""
    weights = put(np.zeros(250_000, np.float32), "data") + number
    worker.copy(weights, overlaps=True)
    jax.jit(lambda x: x - 100, donate_argnums=0)(weights).block_until_ready()
    return np.unique(worker.restore()).tolist()


def test_copies_keep_within_a_containers_limit_with_their_pinned_memory(store, pinned, tmp_path, monkeypatch):
    container, worker = fake_container(tmp_path, monkeypatch, limit=10**8), Worker(store)
    snapshots = {"x": take_apart(put(np.zeros(250_000, np.float32), "data"), "x", worker.around)}
    container.use(10**8 - 1_900_000)
    assert "which is 50% of its free memory" in worker.series.shortage(snapshots)
    container.use(10**8 - 3_900_000)  # half of which holds the copy once, and not twice
    assert not worker.series.shortage(snapshots)
    assert copy_and_donate(worker, 1) == [1] and not pinned
    container.use(0)
    assert copy_and_donate(worker, 2) == [2] and pinned


@pytest.mark.parametrize(("kept", "expected"), [(0, 8), (600_000, 4)])
def test_pinned_memory_is_given_up_if_the_worker_keeps_growing(store, pinned, kept, expected, monkeypatch, capsys):
    monkeypatch.setattr(growth, "_NOISE_BYTES", 0)
    monkeypatch.setattr(growth, "resident_bytes", lambda: 10**9 + kept * len(pinned))
    send = Series._send_part
    monkeypatch.setattr(Series, "_send_part", lambda *args: time.sleep(0.02) or send(*args))  # after the donation
    worker = Worker(store)
    assert [copy_and_donate(worker, number) for number in range(8)] == [[number] for number in range(8)]
    assert len(pinned) == expected and capsys.readouterr().err.count("ordinary memory") == bool(kept)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_chosen_layout_comes_back(store, overlaps):
    values = np.arange(32, dtype=np.float32).reshape(4, 8)
    plain = put(values, "data", "model")
    columns_first = Format(Layout((1, 0)), plain.sharding)
    array = jax.device_put(plain, columns_first)
    step = jax.jit(lambda x: x + 1, in_shardings=columns_first).lower(array).compile()
    worker = Worker(store)
    worker.copy((array, plain), overlaps)
    worker.versions()
    back = Worker(store).restore()
    assert [one.format for one in back] == [array.format, plain.format] and array.format != plain.format
    np.testing.assert_array_equal(step(back[0]), values + 1)


def test_shards_stay_with_their_chips_when_the_devices_are_renumbered(store):
    worker = Worker(store)
    worker.copy(put(np.arange(4.0), ("data", "model")))
    worker.versions()
    back = Worker(store, {2: 0, 3: 1, 0: 2, 1: 3}).restore()
    assert {shard.device.id: shard.data.item() for shard in back.addressable_shards} == {2: 0, 3: 1, 0: 2, 1: 3}


def train_state(rate):
    optax, linen = pytest.importorskip("optax"), pytest.importorskip("flax.linen")
    from flax.training.train_state import TrainState

    model = linen.Dense(2)
    tx = optax.adamw(optax.cosine_decay_schedule(rate, 100))
    return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), jnp.ones(3)), tx=tx)


def test_a_train_state_takes_the_replays_functions_unless_they_differ(store):
    worker, state = Worker(store), train_state(0.1)
    state = state.apply_gradients(grads=state.params)
    worker.copy(state)
    assert jax.tree.structure(worker.restore(train_state(0.1))) == jax.tree.structure(state)
    replayed, other = train_state(0.1), train_state(0.5)
    assert jax.tree.structure(Worker(store).restore(replayed)) == jax.tree.structure(replayed)
    back = Worker(store).restore(other)
    assert back.step == 1 and back.tx.update is not other.tx.update
    expected, found = (one.apply_gradients(grads=one.params).params for one in (state, back))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_likeness_tells_closures_apart_by_their_values():
    def scaled(factor):
        return functools.partial(lambda x, y: factor * x, y=1)

    assert likeness(scaled(2), copying) == likeness(scaled(2), copying) != likeness(scaled(3), copying)
    assert likeness(scaled(jnp.ones(2)), copying) is None


def test_a_look_at_a_partial_function_does_not_change_its_copy(store):
    around, value = Worker(store).around, {"schedule": functools.partial(min, 1)}
    before = take_apart(value, "x", around).body
    assert vars(value["schedule"]) == {} and take_apart(value, "x", around).body == before


def test_an_nnx_model_is_filled_in_place_and_a_state_is_not(store):
    optax, nnx = pytest.importorskip("optax"), pytest.importorskip("flax.nnx")

    def make(seed):
        model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    worker, (model, optimizer) = Worker(store), make(0)
    optimizer.update(model, nnx.state(model, nnx.Param))
    model.eval()
    expected = np.array(model.layers[0].kernel[...])
    worker.copy((model, optimizer))
    worker.versions()
    replayed = make(1)
    kernel, back = replayed[0].layers[0].kernel, Worker(store).restore(replayed)
    assert back[0] is replayed[0] and back[1] is replayed[1] and back[0].layers[0].kernel is kernel
    assert (kernel[...] == expected).all() and back[1].step[...] == 1 and back[0].layers[1].deterministic
    assert (nnx.jit(lambda m: m(jnp.ones(3)))(Worker(store).restore()[0]) == model(jnp.ones(3))).all()

    worker.copy(nnx.state(model, nnx.Param))
    other = nnx.state(make(2)[0], nnx.Param)
    gc.collect()
    assert (worker.restore(other)["layers"][0]["kernel"][...] != other["layers"][0]["kernel"][...]).all()


def test_a_use_of_a_value_leaves_its_essence_and_a_change_does_not(store):
    optax, nnx = pytest.importorskip("optax"), pytest.importorskip("flax.nnx")
    around, model = Worker(store).around, nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.0))
    value = {"state": train_state(0.1), "model": model, "optimizer": nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param)}

    def essence():
        return essence_of(value, take_apart(value, "x", around), around)

    before = essence()
    value["state"].apply_gradients(grads=value["state"].params)
    nnx.jit(lambda model, _: model(jnp.ones(3)))(model, value["optimizer"])
    assert essence() == before
    model.eval()
    assert essence() != before
    value["itself"] = value
    assert essence() == take_apart(value, "x", around).body


@pytest.mark.parametrize("worker_is_new", [False, True])
def test_an_accumulating_optimizer_and_a_config_keep_a_trees_structure(store, worker_is_new):
    optax = pytest.importorskip("optax")

    def make():
        config = SimpleNamespace(width=2)
        return train_state(0.1).replace(tx=optax.MultiSteps(optax.adam(0.1), 2), apply_fn=lambda: config)

    worker, state = Worker(store), make()
    worker.copy(state)
    worker.versions()
    if worker_is_new:
        worker, state = Worker(store), make()
    assert jax.tree.structure(worker.restore(state)) == jax.tree.structure(state)


def test_a_named_tuple_from_a_cell_and_a_nan_in_numpy(store):
    pair = collections.namedtuple("Pair", "a b", module="__main__")
    worker = Worker(store)
    worker.copy(pair(np.array([np.nan]), 2))
    assert worker.versions()[0].has_nan and Worker(store).restore().b == 2


def test_what_cannot_be_copied_is_named(store):
    around, gone = Worker(store).around, jnp.ones(3)
    gone.delete()
    with pytest.raises(TpunbError, match=r"`x\['log'\]\[0\]` is a lock"):
        take_apart({"w": jnp.ones(3), "log": [threading.Lock()]}, "x", around)
    with pytest.raises(TpunbError, match="deleted or donated"):
        take_apart([gone], "x", around)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_value_that_cannot_be_read_leaves_the_others_whole(store, overlaps):
    worker, values = Worker(store), {name: put(np.arange(4.0), "data") + 1 for name in ("before", "gone", "x")}
    entries = {name: Entry(take_apart(one, name, worker.around), name, len(name)) for name, one in values.items()}
    values["gone"].delete()
    worker.series.begin(entries, overlaps)
    settled = worker.series.settle(ALONE, lambda versions: versions)
    assert list(settled.failures) == ["gone"] and "deleted" in settled.failures["gone"]
    assert sorted((one.maker, one.step) for (one,) in settled.versions.values()) == [("before", 6), ("x", 1)]
    assert worker.restore().tolist() == [1, 2, 3, 4]


def version(serial, maker="", has_nan=False):
    return Version(VersionId(serial, "x"), maker, None, "", has_nan, 0, 0, essence=str(serial))


@given(st.lists(st.sets(st.integers(0, 5)), min_size=1, max_size=4))
def test_every_rank_counts_just_the_versions_that_all_have(held):
    vaults = [{one.id: one for one in map(version, serials)} for serials in held]
    answers = {((), series._as_vote(vault.values())): rank for rank, vault in enumerate(vaults)}
    for vault in vaults:
        whole = series._agree(vault, answers, lambda versions: versions).versions.get("x", [])
        assert [one.id.serial for one in whole] == sorted(set.intersection(*held), reverse=True)


def test_the_version_to_go_back_to():
    during_run = [version(3, "run"), version(2, "run"), version(1, "cell")]
    assert [one.id.serial for one in keep_one_to_go_back_to(during_run)] == [3, 1]
    assert [one.id.serial for one in keep_one_to_go_back_to([version(4, "run", True), *during_run])] == [4, 3, 1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e5m2, np.complex64])
def test_only_a_nan_is_a_nan(dtype):
    numbers = [0, -0.0, 1, -1, np.inf, -np.inf]
    assert [has_nan(np.array([*numbers, last], dtype)) for last in (2, np.nan, -np.nan)] == [False, True, True]
