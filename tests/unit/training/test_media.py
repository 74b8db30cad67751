import base64
import io

import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from matplotlib.figure import Figure

import tpunb
from tpunb.backends.jax import arrays
from tpunb.training.media import flatten


def picture(value):
    return PIL.Image.open(io.BytesIO(base64.b64decode(flatten({"it": value}, arrays)["it"]["image"])))


def test_nested_names_are_joined():
    assert flatten({"a": {"b": 1, 2: {"c": "text"}}, "d": None}, arrays) == {"a/b": 1, "a/2/c": "text", "d": None}
    with pytest.raises(tpunb.TpunbError, match="Two metrics are called 'a/b'"):
        flatten({"a": {"b": 1}, "a/b": 2}, arrays)


@pytest.mark.parametrize(
    ("values", "pixels"),
    [
        (np.array([[-1, 0.2, 7, np.nan]]), [[0, 51, 255, 0]]),
        (np.array([[[3], [300]]]), [[3, 255]]),
        (np.array([[True, False]]), [[255, 0]]),
        (jnp.ones((1, 1, 3), jnp.bfloat16), [[[255, 255, 255]]]),
    ],
)
def test_an_arrays_values_become_levels(values, pixels):
    assert np.asarray(picture(tpunb.Image(values))).tolist() == pixels


def test_pictures_need_no_wrapper_and_are_shrunk():
    large = PIL.Image.new("CMYK", (2048, 1024))
    assert picture(large).size == picture(Figure((8, 4))).size == (512, 256) and large.size == (2048, 1024)
    assert picture(np.full((2, 3, 4), 9, np.uint8)).getpixel((2, 1)) == (9, 9, 9, 9)


def test_a_histogram_counts_finite_values():
    found = flatten({"it": tpunb.Histogram(jnp.array([0, 0, 95, np.nan]))}, arrays)["it"]
    assert found == {"histogram": {"first": 0, "exponent": 0, "counts": (2, *[0] * 94, 1)}, "is_part": False}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (tpunb.Image(np.zeros((3, 8, 8))), r"has shape \[3, 8, 8\]"),
        (tpunb.Image("cat.png"), "wraps a str"),
        (tpunb.Histogram({"w": np.zeros(2)}), "wraps a dict"),
    ],
)
def test_what_is_no_picture_is_refused(value, message):
    with pytest.raises(tpunb.TpunbError, match=message):
        flatten({"it": value}, arrays)
