"""A restore gives the saved numbers or refuses, and does the same from the disk as from memory."""

import math
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tpunb import TpunbError
from tpunb.backends.casting import loss_in_cast
from tpunb.backends.jax.checkpoints.store import OrbaxStore

pytest.importorskip("orbax.checkpoint")

ALONE = SimpleNamespace(tally=lambda value: {value: 0})
NUMBERS = [0, 1, -1, 7, 200, 2**24 + 1, 2**40, 2**53 + 1, 2**63 - 1, 0.75, -3.0, 0.1, 1e6, 1e300, math.inf, math.nan, 2j]  # fmt: skip
DTYPES = [np.dtype(getattr(jnp, name)) for name in ["bool", "int4", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "complex64"]]  # fmt: skip


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.inexact)


def holds(dtype, number, may_round):
    """Worked out from the dtype's limits, in Python's exact arithmetic."""
    if isinstance(number, complex):
        return dtype.kind == "c" if number.imag else holds(dtype, number.real, may_round)
    if not is_float(dtype):
        least, most = (0, 1) if dtype.kind == "b" else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))
        return math.isfinite(number) and number == int(number) and least <= number <= most
    if not math.isfinite(number):
        return math.isnan(number) or not dtype.name.endswith("fn")
    digits = len(bin(abs(number.as_integer_ratio()[0]))[2:].rstrip("0"))
    return abs(number) <= float(jnp.finfo(dtype).max) and (may_round or digits <= jnp.finfo(dtype).nmant + 1)


def values_of(dtype):
    numbers = [number for number in NUMBERS if holds(dtype, number, may_round=True)]
    return [np.array(number if is_float(dtype) else int(number), dtype) for number in numbers]


@pytest.mark.parametrize("saved", DTYPES, ids=str)
def test_a_float_may_be_rounded_and_nothing_else_may_change(saved):
    for value in values_of(saved):
        found = {dtype.name: not loss_in_cast("x", value, dtype) for dtype in DTYPES}
        assert found == {dtype.name: holds(dtype, value.item(), is_float(saved)) for dtype in DTYPES}, value


def sharded(values):
    return jax.device_put(values, NamedSharding(Mesh(jax.devices()[:2], "x"), P(*["x"][: values.ndim])))


def leaf(kind, values):
    with jax.enable_x64(True):
        return {"numpy": np.array, "free": jnp.asarray, "sharded": sharded, "python": np.ndarray.item}[kind](values)


@pytest.fixture
def store(tmp_path):
    store = OrbaxStore(str(tmp_path))
    store.open(None, "key", ALONE)
    return store


def restorers(store, state, step=0):
    store.save(step, state)
    store.wait()
    return lambda like: store.restore(step, like), lambda like: store.from_parts(store.to_parts(state), like)


def test_the_disk_and_the_memory_agree_over_a_table_of_types(store):
    generator, kept, lost = random.Random(0), [], []
    while len(kept) < 60:
        saved, wanted = generator.choices(DTYPES, k=2)
        kinds = generator.choices(["numpy", "free", "sharded", "python"], k=2)
        value = generator.choice(values_of(saved))
        if kinds[0] == "python" and saved.kind == "c":
            continue
        shape = () if "python" in kinds else (2,)
        case = leaf(kinds[0], np.full(shape, value)), leaf(kinds[1], np.zeros(shape, wanted)), value.item()
        (kept if kinds[1] == "python" or holds(wanted, value.item(), is_float(saved)) else lost).append(case)
    state, like, numbers = map(list, zip(*kept))
    for restore in restorers(store, state):
        for found, template, number in zip(restore(like), like, numbers, strict=True):
            if not hasattr(template, "dtype"):
                assert repr(found) == repr(number)
                continue
            assert (type(found), found.dtype) == (type(template), template.dtype)
            assert not getattr(template, "committed", False) or found.sharding == template.sharding
            first = np.asarray(found).reshape(-1)[0].item()
            may_round = is_float(found.dtype) and not isinstance(number, int)
            rounded = pytest.approx(number, rel=float(jnp.finfo(found.dtype).eps), nan_ok=True) if may_round else number
            assert first == rounded
    state, like, _ = map(list, zip(*lost[:10]))
    for restore in restorers(store, state, step=1):
        for n in range(10):
            with pytest.raises(TpunbError, match=rf"state\[{n}\] was saved with the value"):
                restore([*state[:n], like[n], *state[n + 1 :]])


def test_the_error_names_the_leaf_and_both_values(store):
    for restore in restorers(store, {"best": 0.75, "tokens": 2**40}):
        assert restore({"best": 0, "tokens": 0.0}) == {"best": 0.75, "tokens": 2**40}
        message = r"state\['tokens'\] was saved with the value 1099511627776, which would become 0 as int32. Give it"
        for like in (jnp.int32(0), jax.ShapeDtypeStruct((), np.int64)):
            with pytest.raises(TpunbError, match=message):
                restore({"best": 0, "tokens": like})
        with pytest.raises((TpunbError, ValueError), match=r"state\['best'\] is text, and was saved as float64"):
            restore({"best": "", "tokens": 0})


def test_a_restored_array_has_the_templates_layout(store):
    values = np.arange(32, dtype=np.float32).reshape(4, 8)
    plain = sharded(values)
    columns_first = Format(Layout((1, 0)), plain.sharding)
    chosen, abstract = jax.device_put(plain, columns_first), jax.ShapeDtypeStruct((4, 8), "f", sharding=columns_first)
    for restore in restorers(store, [chosen, plain, chosen, plain]):
        back = restore([chosen, chosen, plain, abstract])
        assert [one.format for one in back] == [chosen.format, chosen.format, plain.format, chosen.format]
        np.testing.assert_array_equal(back, [values] * 4)


def test_a_ref_is_saved_as_its_contents_and_is_filled_in_place(store):
    ref, like = (jax.new_ref(sharded(np.zeros(4, np.float32))) for _ in range(2))
    bump = jax.jit(lambda: like.__setitem__(..., like[...] + 10))
    for step in range(2):
        ref[...] += 1
        before = store.versions([ref])
        store.save(step, [ref, ref])
        store.wait()
        assert store.versions([ref]) == before
        bump()
        back = store.restore(step, [like, sharded(np.zeros(4, np.float32))])
        bump()
        assert back[0] is like and (like[...] == step + 11).all() and (back[1] == step + 1).all()
    ref[...] += 1
    assert store.versions([ref]) != before
    _, other = store.from_parts(store.to_parts([array := ref[...], array]), [like, array])
    bump()
    assert (like[...] == 13).all() and (other == 3).all()
