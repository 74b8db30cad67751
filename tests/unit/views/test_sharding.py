"""Pictures of meshes and shardings."""

import json
import re

import pytest
from hypothesis import given, settings

from tests.support.strategies import sharded
from tests.support.topologies import slice_info
from tpunb.arrays.layout import Layout, LayoutKind, MeshInfo, bounds
from tpunb.backends.jax.arrays import layout as layout_of
from tpunb.model.hosts import name_devices
from tpunb.views.arrays.mesh import MeshView
from tpunb.views.arrays.sharding import ShardingView
from tpunb.views.arrays.tree_sharding import TreeShardingView

INFO = slice_info("v6e-16")
MESH = MeshInfo(("data", "model"), (4, 4), tuple(range(16)))


def on_mesh(shape, *spec, mesh=MESH, **more):
    return Layout(shape, "float32", 32, LayoutKind.NAMED, mesh, tuple((axis,) if axis else () for axis in spec), **more)


def tiles(record):
    return [set(devices) for _, devices, _, _ in record["panels"][0]["targets"]]


@settings(max_examples=30)
@given(sharded())
def test_any_array_can_be_drawn_and_each_tile_has_jaxs_holders(array):
    view = ShardingView(INFO, "a", layout_of(array))
    assert view.png().startswith(b"\x89PNG") and json.dumps(view.record(), allow_nan=False)
    if all(array.shape):
        holders = {}
        for device, index in array.sharding.devices_indices_map(array.shape).items():
            holders.setdefault(bounds(index, array.shape), set()).add(device.id)
        assert sorted(tiles(view.answer("draw", {})), key=min) == sorted(holders.values(), key=min)


@pytest.mark.parametrize("name", ["v6e-1", "v3-32", "v4-16", "v6e-256", "tpu7x-1024"])
def test_each_picture_fits_a_narrow_window(name):
    info = slice_info(name)
    count = len(info.devices)
    mesh = MeshInfo(("data", "model"), (max(1, count // 4), min(4, count)), tuple(range(count)))
    for view in (MeshView(info, mesh), ShardingView(info, "w", on_mesh((4096, 4096), "data", "model", mesh=mesh))):
        assert max(map(int, re.findall(r'<img .*? width="(\d+)"', view.html()))) <= 720
        assert len(repr(view)) < 5000 and "simulated" in repr(view)


def test_markup_in_names_stays_text():
    evil, info = "<script>$x$</script>", slice_info("v6e-4")
    layout = on_mesh((4,), evil, mesh=MeshInfo((evil,), (4,), (0, 1, 2, 3)))
    for view in (
        TreeShardingView(info, evil, [(evil, layout)]),
        ShardingView(info, evil, layout),
        MeshView(info, layout.mesh),
    ):
        assert "<script" not in view.html() and "&lt;script" in view.html()
        for part in view.record()["parts"]:
            as_html = [
                part.get("html"),
                *(panel["svg"] for panel in part.get("panels", ())),
                *(node["cells"] for node in part.get("nodes", ())),
            ]
            assert "<script" not in str(as_html)


def test_an_index_finds_its_holders_and_any_two_dimensions_can_be_drawn():
    view = ShardingView(INFO, "w", on_mesh((8, 6, 16), "data", None, None))
    assert view.answer("draw", {"index": "5, 0, -1"})["chosen"] == {
        "devices": [8, 9, 10, 11],
        "label": "w[5, 0, 15] is on devices 8-11 · host 2 · chips (0, 2, 0), (1, 2, 0), (0, 3, 0) and (1, 3, 0)",
    }
    drawn = view.answer("draw", {"rows": 1, "columns": 1, "changed": "columns"})
    assert [control["value"] for control in drawn["controls"][1:3]] == [0, 1]
    assert "dim 0 = 6:8" in view.answer("draw", {"rows": 1, "columns": 2})["panels"][0]["svg"]


def test_with_an_axis_a_device_keeps_its_chip_and_slice_and_a_sub_mesh_says_who_is_outside():
    half = MeshInfo(("data", "model"), (2, 4), tuple(range(8)))
    drawn = ShardingView(INFO, "w", on_mesh((8, 8), "data", "model", mesh=half)).answer("draw", {"axis": "data"})
    assert drawn["groups"] == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert (
        drawn["about"][5]
        == f"device 5 · host 1 · chip {INFO.devices[5].coords} · data=1, model=1 · holds [4:8, 2:4] · 32 B"
    )
    assert drawn["about"][9].endswith("outside the mesh · holds none of it")


def test_the_one_mistake_comes_first_and_the_shared_layout_is_one_line():
    names = [first + second for first in "abcdef" for second in "abcdefghij"]
    leaves = [(f"['{name}']", on_mesh((4096, 1024 + 4 * n), None, "model")) for n, name in enumerate(names[:59])]
    leaves.insert(40, ("['oops']", on_mesh((512, 1024), None, None)))
    _, _, mistake, shared, _, first_row, *_ = repr(TreeShardingView(INFO, "params", leaves)).splitlines()
    assert mistake.startswith("oops is replicated over data, model") and "unlike 59 others" in mistake
    assert TreeShardingView(INFO, "params", leaves).record()["parts"][-1]["nodes"][0]["note"] == "replicated, 16 copies"
    assert shared.startswith("Each of 59 arrays is replicated over data") and first_row.startswith("oops")


def test_a_layer_that_is_split_otherwise_comes_first_and_a_usual_model_has_no_such_row():
    def layers(odd):
        up = [
            (f"[{n}]['up']", on_mesh((1024, 1024), *(("model", "data") if n == odd else ("data", "model"))))
            for n in range(6)
        ]
        return (
            up
            + [(f"[{n}]['down']", on_mesh((1024, 1024), "model", "data")) for n in range(6)]
            + [("['scale']", on_mesh((64,), None))]
        )

    assert "[4].up is unlike its 5 siblings, which are P(data, model)." in repr(TreeShardingView(INFO, "p", layers(4)))
    assert "unlike" not in repr(TreeShardingView(INFO, "p", layers(None)))


def test_device_ids_dont_read_as_one_number():
    assert name_devices([2, 2050, 2051]) == "devices 2, 2050-2051"
