"""Layouts, selections and pictures, against JAX and NumPy in this process."""

import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.topologies import slice_info
from tpunb.analysis import values
from tpunb.backends.jax.arrays import layout as layout_of
from tpunb.records.arrays import Layout, MeshInfo
from tpunb.records.values import Stats
from tpunb.views.mesh import MeshView
from tpunb.views.sharding import ShardingView, TreeShardingView


@st.composite
def sharded(draw):
    sizes = draw(st.sampled_from([(12,), (3, 4), (2, 3, 2), (1, 12), (2, 2)]))
    devices = np.array(draw(st.permutations(jax.devices()))[: math.prod(sizes)]).reshape(sizes)
    mesh = jax.sharding.Mesh(devices, tuple("abc")[: len(sizes)])
    spec = [[] for _ in range(draw(st.integers(0, 4)))]
    for axis in draw(st.permutations(mesh.axis_names)):
        if (dim := draw(st.integers(0, len(spec)))) < len(spec):
            spec[dim].append(axis)
    shape = tuple(draw(st.integers(0, 3)) * math.prod(mesh.shape[axis] for axis in axes) for axes in spec)
    sharding = jax.NamedSharding(mesh, jax.P(*(tuple(axes) or None for axes in spec)))
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)


def first_replicas(array):
    return {str(index): index for index in array.sharding.devices_indices_map(array.shape).values()}.values()


@given(sharded())
def test_slices_are_jaxs(array):
    layout = layout_of(array)
    assert layout.indices() == {d.id: i for d, i in array.sharding.devices_indices_map(array.shape).items()}
    assert layout.shard_shape == array.sharding.shard_shape(array.shape)


@settings(max_examples=400)
@given(sharded(), st.data())
def test_a_selection_from_shards_is_numpys(array, data):
    whole = np.arange(math.prod(array.shape)).reshape(array.shape)
    keys = [arrays.basic_indices(array.shape, allow_newaxis=True)]
    if array.shape and all(array.shape):
        keys += [arrays.integer_array_indices(array.shape), arrays.arrays(bool, array.shape[:2])]
        keys += [st.tuples(st.just(...), st.lists(st.integers(-array.shape[-1], array.shape[-1] - 1), max_size=3))]
    key = data.draw(st.one_of(keys))
    wanted, finish = values.plan_selection(key, array.shape)
    fetched = np.full(tuple(map(len, wanted)), -1)
    for index in first_replicas(array):
        if overlap := values.intersect(wanted, index, array.shape):
            fetched[overlap[0]] = whole[index][overlap[1]]
    np.testing.assert_array_equal(fetched[finish], whole[key], strict=True)


def test_a_bad_index_is_numpys_error():
    with pytest.raises(IndexError, match="index 8 is out of bounds for axis 1"):
        values.plan_selection((0, [1, 8]), (8, 8))


@given(sharded(), st.integers(0, 1000))
def test_statistics_and_heat_maps_from_shards_are_numpys(array, seed):
    whole, layout = np.asarray(np.random.default_rng(seed).normal(1e6, 1, array.shape)), layout_of(array)
    if not whole.size:
        return
    stats = sum((values.statistics(np.asarray(whole[index])) for index in first_replicas(array)), Stats())
    assert (stats.min, stats.max, stats.mean, stats.std) == pytest.approx(
        (whole.min(), whole.max(), whole.mean(), whole.std())
    )
    patches = [values.patch(layout, index, np.asarray(whole[index]), 100) for index in first_replicas(array)]
    hidden = tuple(set(range(whole.ndim)) - set(values.plane(layout)))
    np.testing.assert_allclose(values.heat_map(layout, patches, 100)[0], np.atleast_2d(whole.mean(hidden)), rtol=1e-12)


@settings(max_examples=15)
@given(sharded())
def test_any_array_can_be_drawn(array):
    assert ShardingView(slice_info("v6e-16"), "a", layout_of(array)).png().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["v6e-1", "v3-32", "v6e-256", "tpu7x-1024"])
def test_pictures_fit_the_page(name):
    info = slice_info(name)
    count = len(info.devices)
    mesh = MeshInfo(("data", "model"), (max(1, count // 4), min(4, count)), tuple(range(count)))
    layout = Layout((4096, 4096), "float32", 32, "named", mesh, (("data",), ("model",)))
    for view in (MeshView(info, mesh), ShardingView(info, "w", layout)):
        assert int(re.search(r'<img .*? width="(\d+)"', view.html())[1]) <= 940
        assert len(repr(view)) < 5000 and "simulated" in repr(view)


def test_markup_in_names_stays_text():
    evil, info = "<script>$x$</script>", slice_info("v6e-4")
    layout = Layout((4,), "float32", 32, "named", MeshInfo((evil,), (4,), (0, 1, 2, 3)), ((evil,),))
    for view in (
        TreeShardingView(info, evil, [(evil, layout)]),
        ShardingView(info, evil, layout),
        MeshView(info, layout.mesh),
    ):
        assert "<script" not in view.html() and "&lt;script" in view.html()
