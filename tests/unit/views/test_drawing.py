"""Pictures of awkward numbers."""

import re
import sys

import numpy as np
import pytest

from tpunb.arrays import cells
from tpunb.arrays.shards import host_layout
from tpunb.arrays.statistics import Bins
from tpunb.arrays.windows import Window, whole
from tpunb.views.drawing.curves import Axis, Curve, Pen, draw_chart
from tpunb.views.drawing.heat import HeatMap
from tpunb.views.drawing.histogram import draw_histogram


@pytest.mark.parametrize("values", [[[10000.25, 10000.5], [10000.375, 10000.125]], [[20_000_001, 20_000_002]]])
def test_close_values_are_written_differently(values):
    values = np.array(values)
    window = Window(whole(values.shape), (0, 1))
    picture = HeatMap(
        host_layout(values), window, cells.join(window, cells.patches(window, window.spans, values[None])), False
    )
    written = re.findall(r">([\d.]+)</text>", picture.draw((), None).record()["svg"])[: values.size]
    np.testing.assert_allclose(np.array(written, float), values.ravel(), rtol=0, atol=0.006)


@pytest.mark.parametrize("steps", [[0, 1], [2**62]])
@pytest.mark.parametrize("value", [sys.float_info.max, -sys.float_info.max, 5e-324, 0, np.nan])
def test_any_number_can_be_charted(steps, value):
    curve = Curve(Pen("", "#000000"), np.array(steps, float), np.full(len(steps), float(value)))
    for canvas in (
        draw_chart("a", [curve], Axis(least_step=1), Axis()),
        draw_histogram(Bins.of([np.array([value, 0.0])]), 300, 100),
    ):
        assert 100 < canvas.raster().width < 1000
