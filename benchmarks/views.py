"""Drawing views, beside Matplotlib; and inspecting many leaves, beside pulling them and asking NumPy."""

import io
import subprocess
import sys
from unittest import mock

import numpy as np

import tpunb
from benchmarks.timing import interleaved, report
from tests.support.slices import PRELUDE

# Each runs in a fresh process, as the first view of a notebook also pays for its imports.
DRAWING = """
import json, sys, time
import tpunb.client.session.session  # which a connected notebook has imported
from tests.support.topologies import slice_info
from tpunb.arrays.layout import Layout, LayoutKind, MeshInfo
info = slice_info(sys.argv[1])
count = len(info.devices)
mesh = MeshInfo(("data", "model"), (count // 4, 4), tuple(range(count)))
layout = Layout((16 * count, 4096), "float32", 32, LayoutKind.NAMED, mesh, (("data",), ("model",)))
start = time.perf_counter()
if sys.argv[2] == "matplotlib":
    from benchmarks.views import draw_boxes
    draw_boxes(count)
else:
    from tpunb.views.arrays.mesh import MeshView
    from tpunb.views.arrays.sharding import ShardingView
    view = ShardingView(info, "w", layout) if sys.argv[2] == "sharding" else MeshView(info, mesh)
    view.bundle(), json.dumps(view.record())
print(time.perf_counter() - start)
"""
LEAVES = "tree = {{f'layer{{n}}': put(np.full((16, 16), n, np.float32), 'data', 'model') for n in range({})}}"


def draw_boxes(count):
    """The least that Matplotlib must do for such a picture: a box for each shard and for each chip."""
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    figure = Figure((7, 3), dpi=200)
    corners = np.random.default_rng(0).random((2 * count, 1, 2)) + np.array([(0, 0), (0, 1), (1, 1), (1, 0)]) / 50
    figure.add_axes((0, 0, 1, 1)).add_collection(PolyCollection(corners))
    figure.savefig(io.BytesIO(), format="png")


def first_draw(slice_type, what):
    return float(subprocess.check_output([sys.executable, "-c", DRAWING, slice_type, what]))


def inspect_for_a_page(tpu):
    from tpunb.views.live import page  # here, or Matplotlib's process would import it too

    with mock.patch.object(page, "is_watching", return_value=True):  # so that the hosts keep their copies for zooming
        return tpu.inspect("tree").bundle()


def pull_and_summarise(tpu):
    return [(a.min(), a.max(), a.mean(), a.std(), np.isnan(a).sum()) for a in tpu.pull("tree").values()]


def drawing():
    for slice_type, count in (("v6e-16", 16), ("v5p-2048", 1024), ("tpu7x-10240", 10_240)):
        names = {"tpunb": "sharding", "tpunb, mesh": "mesh", "matplotlib, boxes only": "matplotlib"}
        contestants = {name: lambda what=what, on=slice_type: first_draw(on, what) for name, what in names.items()}
        report(f"A first draw of {count:,} devices, static and live", interleaved(contestants, rounds=3))


def inspecting():
    with tpunb.connect(simulate="v6e-16") as tpu:
        tpu.run(PRELUDE)
        for count in (1000, 10_000):
            tpu.run(LEAVES.format(count))

            contestants = {
                "tpunb": lambda: inspect_for_a_page(tpu),
                "pull, then NumPy": lambda: pull_and_summarise(tpu),
            }
            report(f"Inspecting {count:,} leaves of [16, 16] on 16 devices", interleaved(contestants, rounds=5))


if __name__ == "__main__":
    drawing()
    inspecting()
