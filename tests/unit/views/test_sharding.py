"""Pictures of meshes and shardings."""

import re

import pytest
from hypothesis import given, settings

from tests.support.strategies import sharded
from tests.support.topologies import slice_info
from tpunb.arrays.layout import Layout, LayoutKind, MeshInfo
from tpunb.backends.jax.arrays import layout as layout_of
from tpunb.views.arrays.mesh import MeshView
from tpunb.views.arrays.sharding import ShardingView, TreeShardingView


@settings(max_examples=15)
@given(sharded())
def test_any_array_can_be_drawn(array):
    assert ShardingView(slice_info("v6e-16"), "a", layout_of(array)).png().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["v6e-1", "v3-32", "v6e-256", "tpu7x-1024"])
def test_pictures_fit_the_page(name):
    info = slice_info(name)
    count = len(info.devices)
    mesh = MeshInfo(("data", "model"), (max(1, count // 4), min(4, count)), tuple(range(count)))
    layout = Layout((4096, 4096), "float32", 32, LayoutKind.NAMED, mesh, (("data",), ("model",)))
    for view in (MeshView(info, mesh), ShardingView(info, "w", layout)):
        assert int(re.search(r'<img .*? width="(\d+)"', view.html())[1]) <= 940
        assert len(repr(view)) < 5000 and "simulated" in repr(view)


def test_markup_in_names_stays_text():
    evil, info = "<script>$x$</script>", slice_info("v6e-4")
    layout = Layout((4,), "float32", 32, LayoutKind.NAMED, MeshInfo((evil,), (4,), (0, 1, 2, 3)), ((evil,),))
    for view in (
        TreeShardingView(info, evil, [(evil, layout)]),
        ShardingView(info, evil, layout),
        MeshView(info, layout.mesh),
    ):
        assert "<script" not in view.html() and "&lt;script" in view.html()
