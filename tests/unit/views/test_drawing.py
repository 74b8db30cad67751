"""What can be read off the pictures."""

import io
import re
import sys

import numpy as np
import PIL.Image
import pytest

from tests.support.topologies import slice_info
from tpunb.arrays import cells
from tpunb.arrays.layout import Layout, LayoutKind, MeshInfo
from tpunb.arrays.reducing.stacks import HostStack
from tpunb.arrays.shards import host_layout
from tpunb.arrays.statistics import Bins
from tpunb.arrays.windows import Window, whole
from tpunb.views.drawing.canvas import Canvas, as_png
from tpunb.views.drawing.chips import ChipGrid, Mark
from tpunb.views.drawing.colours import GREY, NOT_FINITE, PAPER, rgb
from tpunb.views.drawing.curves import Axis, Curve, Pen, draw_chart
from tpunb.views.drawing.heat import HeatMap
from tpunb.views.drawing.histogram import draw_histogram
from tpunb.views.programs.collective import CollectiveView
from tpunb.views.programs.comms import draw_bars


def heat_map_of(values):
    window = Window(whole(values.shape), (0, 1))
    found = cells.join(window, [cells.patch(window, window.spans, HostStack(values[None]))])
    return HeatMap(host_layout(values), window, found, shows_means=False, hosts={}).draw((), None)


def texts(canvas):
    return re.findall(r">([^<]+)</text>", canvas.record()["svg"])


def test_a_nan_shows_in_a_causal_mask_and_the_key_has_the_outlier():
    scores = np.where(np.tri(512, dtype=bool), np.random.default_rng(0).normal(size=(512, 512)), -np.inf)
    scores[10, 400], scores[300, 20], scores[400, 100] = np.nan, np.inf, 60
    canvas = heat_map_of(scores)
    colours = {colour[:3] for _, colour in canvas.raster().getcolors(2**24)}
    assert len({rgb(colour) for colour, _ in NOT_FINITE.values()} & colours) == 3
    assert texts(canvas).count("×") == texts(canvas).count("+") == 2 and {"-60", "60"} <= set(texts(canvas))


def test_chips_have_coordinates_and_a_flag_leaves_the_id():
    written = texts(ChipGrid(slice_info("v4-16"), 290).draw("Chips", {5: Mark("#7db8e8", "2049", NOT_FINITE["NaN"])}))
    assert {"x=0", "y=0", "1", "z = 0", "z = 1", "2049", "×"} <= set(written)


@pytest.mark.parametrize("page", ["#ffffff", "#111111"])
def test_a_static_picture_takes_the_pages_background_and_its_text_reads_on_it(page):
    def luminance(pixels):  # as WCAG defines it
        linear = np.where(pixels <= 10, pixels / 255 / 12.92, ((pixels / 255 + 0.055) / 1.055) ** 2.4)
        return linear @ (0.2126, 0.7152, 0.0722) + 0.05

    canvas = Canvas("")
    canvas.box((0, 0, 100, 20), GREY, 0.2)
    canvas.heading(0, 40, "A heading")
    canvas.text(0, 60, "and a label", align="left")
    canvas.box((0, 80, 100, 20), "#0000ff", edge=PAPER, weight=4)
    picture = PIL.Image.open(io.BytesIO(as_png([canvas])))
    shown = np.asarray(PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, page), picture))[..., :3]
    paper = np.array(rgb(page))
    assert (shown[0] == paper).all() and (shown[175, 100] == paper).all()  # the margin, and the edge of the box
    np.testing.assert_allclose(shown[30, 100], 0.8 * paper + 0.2 * np.array(rgb(GREY)), atol=1)
    for rows in (slice(75, 110), slice(115, 150)):
        ratios = luminance(shown[rows]) / luminance(paper)
        assert max(ratios.max(), 1 / ratios.min()) > 4.2


def test_no_label_of_the_bars_is_clipped():
    image = np.asarray(PIL.Image.open(io.BytesIO(draw_bars({"compute": [("", 1.0)], "a": [("all-gather", 2.0)]}))))
    assert not image[:, :8, 3].any() and not image[:, -8:, 3].any() and image[:, 8:40, 3].any()


@pytest.mark.parametrize(("columns", "has_numbers"), [(2, True), (16, False)])
def test_a_collective_has_numbers_on_both_sides_or_on_neither(columns, has_numbers):
    mesh = MeshInfo(("model",), (4,), (0, 1, 2, 3))
    layouts = tuple(
        Layout((1, 4 * columns), "int32", 32, LayoutKind.NAMED, mesh, ((), axes)) for axes in (("model",), ())
    )
    gathered = 100 + np.arange(4 * columns)[None]
    before = {
        device: cells.thumbnail(HostStack(block[None])) for device, block in enumerate(np.split(gathered, 4, axis=1))
    }
    after = dict.fromkeys(before, cells.thumbnail(HostStack(gathered[None])))
    view = CollectiveView(slice_info("v6e-4"), "all_gather", "x", ("model",), layouts, before, after)
    assert [texts(panel).count("101") for panel in view._panels()] == ([1, 4] if has_numbers else [0, 0])


@pytest.mark.parametrize("values", [[[10000.25, 10000.5], [10000.375, 10000.125]], [[20_000_001, 20_000_002]]])
def test_close_values_are_written_differently(values):
    values = np.array(values)
    written = texts(heat_map_of(values))[: values.size]
    np.testing.assert_allclose(np.array(written, float), values.ravel(), rtol=0, atol=0.006)


@pytest.mark.parametrize("steps", [[0, 1], [2**62]])
@pytest.mark.parametrize("value", [sys.float_info.max, -sys.float_info.max, 5e-324, 0, np.nan])
def test_any_number_can_be_charted(steps, value):
    curve = Curve(Pen("", "#000000"), np.array(steps, float), np.full(len(steps), float(value)))
    for canvas in (
        draw_chart("a", [curve], Axis(least_step=1), Axis()),
        draw_histogram(Bins.of(HostStack(np.array([[value, 0.0]]))), 300, 100),
    ):
        assert 100 < canvas.raster().width < 1000


def test_a_chart_has_a_gap_where_values_are_not_finite():
    values = np.r_[np.ones(30), np.full(40, np.nan), np.ones(30)]
    chart = draw_chart("loss", [Curve(Pen("", "#0000ff"), np.arange(100.0), values)], Axis(), Axis())
    pixels = np.asarray(PIL.Image.open(io.BytesIO(as_png([chart]))).convert("RGB")).astype(int)
    is_drawn = (pixels[..., 2] - pixels[..., 0] > 150).any(0)
    assert np.count_nonzero(np.diff(is_drawn)) == 4


@pytest.mark.parametrize(
    ("values", "labels"), [([7.5] * 9, ["7.5"]), ([0.0], ["1", "0"]), (range(16), ["1", "0", "5"])]
)
def test_a_histogram_of_few_values_has_plain_labels(values, labels):
    written = texts(draw_histogram(Bins.of(HostStack(np.array([values]))), 300, 100))[1:]
    assert set(labels) <= set(written) and max(map(len, written)) <= 3
