"""A `jax.Ref` is copied after any number of writes, and is filled in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from tests.unit.protection.workers import Worker, put
from tpunb.backends.jax import arrays, copying
from tpunb.protection.snapshots import take_apart

START = np.arange(16, dtype=np.float32).reshape(4, 4)
PLACES = {"one device": jnp.asarray, "replicated": put, "split": lambda values: put(values, "data", "model")}


def bumping(ref):
    return jax.jit(lambda: ref.__setitem__(..., ref[...] + 1))


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_each_copy_has_the_latest_writes_and_fills_the_ref_that_a_function_holds(store, place, overlaps):
    worker, ref = Worker(store), jax.new_ref(PLACES[place](START))
    bump = bumping(ref)
    for count in range(3):
        worker.copy({"ref": ref}, overlaps)
        overlaps or worker.versions()
        bump()
        bump()
        assert worker.restore({"ref": ref})["ref"] is ref
        bump()
        np.testing.assert_array_equal(ref[...], START + count + 1)
    replayed = jax.new_ref(PLACES[place](START * 0))
    bump = bumping(replayed)
    bump()
    assert Worker(store).restore({"ref": replayed})["ref"] is replayed
    bump()
    np.testing.assert_array_equal(replayed[...], START + 3)


def test_a_ref_that_is_made_anew_has_its_type_and_its_layout(store):
    columns_first = Format(Layout((1, 0)), put(START, "data").sharding)
    refs = [jax.new_ref(one) for one in (put(START, "data"), jnp.asarray(1.0), jax.random.key(1, impl="rbg"))]
    copying.private.fill_ref(refs[0], jax.device_put(put(START, "data"), columns_first))
    worker = Worker(store)
    worker.copy(refs)
    worker.versions()
    back = Worker(store).restore()
    assert back[0].format == refs[0].format and [one.aval for one in back] == [one.aval for one in refs]
    back[0][...] += 1
    assert (back[0][...] == START + 1).all() and back[1][...] == 1 and back[2][...] == refs[2][...]


@pytest.mark.parametrize("place", PLACES)
def test_a_look_and_a_view_follow_each_write(store, place):
    around, ref = Worker(store).around, jax.new_ref(PLACES[place](START))

    def look():
        snapshot = take_apart(ref, "ref", around)
        return snapshot.body, [copying.mark_of(array) for array in snapshot.arrays]

    for count in range(3):
        before = look()
        assert all(array.buffers() is not None for array in arrays.live_arrays())
        for index, piece in arrays.as_array(ref).pieces():  # on a CPU a piece keeps its buffer from being donated
            np.testing.assert_array_equal(piece, START[index] + count)
        assert look() == before
        ref[...] += 1
        assert look()[0] == before[0] and look()[1] != before[1]


def test_the_refs_of_an_nnx_model_and_of_its_state_are_filled_in_place(store):
    nnx = pytest.importorskip("flax.nnx")
    with nnx.var_defaults(ref=True):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    ref, worker = model.bias.get_raw_value(), Worker(store)
    for value in (model, nnx.state(model)):
        worker.copy(value)
        worker.versions()
        bumping(ref)()
        worker.restore(value)
        assert model.bias.get_raw_value() is ref and ref[...].tolist() == [0, 0]
