"""Layouts, against JAX's own slices."""

from hypothesis import given

from tests.support.strategies import sharded
from tpunb.backends.jax.arrays import layout as layout_of


@given(sharded())
def test_slices_are_jaxs(array):
    layout = layout_of(array)
    assert layout.indices() == {d.id: i for d, i in array.sharding.devices_indices_map(array.shape).items()}
    assert layout.shard_shape == array.sharding.shard_shape(array.shape)
