"""Shards that are reduced on their device, against NumPy. Each program takes half a second to compile."""

import os
from unittest import mock

import jax
import numpy as np
import pytest

from tests.support import numbers
from tpunb.arrays import cells, statistics
from tpunb.arrays.reducing import kernels
from tpunb.arrays.reducing.stacks import HostStack
from tpunb.arrays.reducing.tiling import Ruling, Tiling
from tpunb.arrays.shards import reduce_shards
from tpunb.arrays.windows import Window, whole
from tpunb.backends.jax import arrays
from tpunb.backends.jax.reducing import device_stack
from tpunb.backends.jax.reducing.device_stack import DeviceStack
from tpunb.backends.jax.reducing.settings import plain_settings

# The kernels themselves are tested for every type in NumPy. These are the types that XLA treats in a way of its own.
SOME = [dtype for dtype in numbers.DTYPES if dtype.name in ("int4", "bfloat16", "float32", "uint64", "complex64")]
DTYPES = numbers.DTYPES if os.environ.get("TPUNB_ALL_DTYPES") else SOME


def never_read(*_):
    raise AssertionError("The shard was copied to the host.")


def on_device(values, box=None, read=never_read):
    with jax.enable_x64(True):
        return DeviceStack(jax.device_put(values, jax.devices()[1]), box or whole(values.shape), read)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(device_stack, "MOST_VALUES", 2**10)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_device_has_numpys_answers(dtype):
    rng = np.random.default_rng(list(dtype.name.encode()))
    for kind in numbers.KINDS * 3:
        values = numbers.hard_values(rng, dtype, (47, 53), kind)
        numbers.check_statistics(stack := on_device(values), values, precision=1e-6)
        if dtype.name == "float32" or DTYPES is not SOME:
            numbers.check_places(stack, values)
            numbers.check_histogram(stack, values)
            assert statistics.checksum(stack) == statistics.checksum(HostStack(values[None]))


def test_an_uncommitted_shard_is_reduced_and_cut_on_its_own_device():
    with jax.default_device(jax.devices()[2]):
        data = jax.numpy.ones((4, 4))
    with plain_settings(data):
        assert jax.jit(lambda x: x.sum())(data).devices() == data[:2].devices() == {jax.devices()[2]}


def test_a_box_gives_its_cells_under_any_settings():
    values = np.random.default_rng(0).normal(size=(3, 70, 90)).astype(np.float32)
    values[1, 30, 40] = np.nan
    box, window = ((1, 3), (7, 68), (2, 90)), Window(((1, 3), (0, 70), (0, 90)), (2, 1), (18, 14))
    stack, mesh = on_device(values, box), jax.make_mesh((12,), ("x",))
    with (
        jax.set_mesh(mesh),
        jax.enable_x64(True),
        jax.transfer_guard("disallow_explicit"),
        jax.debug_nans(True),
        jax.disable_jit(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_device(jax.devices()[5]),
    ):
        found = cells.join(window, [cells.patch(window, box, stack)])
    inside = np.ma.masked_all(values.shape)
    inside[1:, 7:68, 2:] = np.ma.masked_invalid(values[1:, 7:68, 2:])
    by_cell = inside.reshape(3, 14, 5, 18, 5).transpose(3, 1, 0, 2, 4).reshape(18, 14, -1)
    for got, expected in ((found.mean, by_cell.mean(2)), (found.min, by_cell.min(2)), (found.max, by_cell.max(2))):
        np.testing.assert_allclose(got, expected.filled(np.nan), atol=1e-12)
    assert np.argwhere(found.nan).tolist() == [[8, 6]]


@pytest.mark.parametrize(("message", "tries"), [("RESOURCE_EXHAUSTED: no room", 4), ("UNIMPLEMENTED: f64", 1)])
def test_a_device_that_runs_no_program_is_read(message, tries, monkeypatch):
    values = np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32)
    monkeypatch.setattr(device_stack, "MOST_VALUES", 2**20)
    with mock.patch.object(DeviceStack, "_launch", side_effect=jax.errors.JaxRuntimeError(message)) as launch:
        stack = on_device(values, ((3, 40), (0, 45)), arrays.read)
        stats = statistics.statistics(stack)
        assert launch.call_count == tries and stats.mean == pytest.approx(values[3:, :45].mean(dtype=float))
        numbers.check_histogram(stack, values[3:, :45])


@pytest.mark.parametrize(("length", "kind"), [(2**20, HostStack), (2**20 + 1, DeviceStack)])
def test_only_a_large_shard_stays_on_its_device(length, kind):
    array = arrays.as_array(jax.device_put(np.r_[np.zeros(length - 1), np.nan].astype(np.float32)))
    found = reduce_shards(lambda stack: (type(stack), statistics.holds_nan(stack)), array, array.shards())
    assert found == [(kind, True)]


def test_a_program_needs_room_for_a_piece_and_not_for_the_shard():
    shard, most_values = jax.ShapeDtypeStruct((60_000, 250_000), jax.numpy.bfloat16), 2**18  # 30 GB
    tiling = Tiling((1, *shard.shape), [Ruling(1), Ruling(750, 7), Ruling(1954, 3)], most_values)
    program = device_stack._program(kernels.moments, tiling.cuts)
    needs = program.lower(shard, np.zeros(2, np.int32), tiling.table[:256].astype(np.int32)).compile().memory_analysis()
    assert 0 < needs.temp_size_in_bytes + needs.output_size_in_bytes < 4 * most_values * device_stack._ROOM_PER_VALUE


@pytest.mark.parametrize("devices", [1, 2])
def test_a_shard_is_not_found_again_once_it_is_dropped_donated_or_changed(devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], "x"), jax.P("x"))
    kept, dropped, donated, start = (jax.device_put(np.ones(2**17, np.float32), sharding) + n for n in range(4))
    ref = jax.new_ref(start)
    shards = [arrays.as_array(value).shards()[0].on_device for value in (kept, dropped, donated, ref)]
    del dropped
    jax.jit(lambda value: value + 1, donate_argnums=0)(donated)
    ref[...] += 1
    assert [shard.stack(((0, 4),)) is not None for shard in shards] == [True, False, False, False]
