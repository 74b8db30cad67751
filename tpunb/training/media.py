"""The metrics that are more than one number: nested dicts, images and histograms."""

from __future__ import annotations

import base64
import dataclasses
import io
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tpunb.arrays.reader import ArrayReader, DeviceArray, is_numpy_numbers
from tpunb.arrays.reducing.stacks import HostStack
from tpunb.arrays.shards import concrete, distinct_shards, reduce_shards
from tpunb.arrays.statistics import Bins
from tpunb.model.errors import TpunbError

if TYPE_CHECKING:  # few runs need it, so it is imported late
    import PIL.Image

LONGEST_SIDE = 512


class Image:
    """A picture for `tpunb.report`. It is stored as a PNG of at most 512 pixels a side.

    Args:
        value: A PIL image, a matplotlib figure, or an array of shape [height, width] or [height, width, 1, 3 or 4].
            Floats run from 0 to 1, integers from 0 to 255, and values outside are clipped. Each host must hold all of
            the array.

    Example:
        tpunb.report(attention=tpunb.Image(weights / weights.max()))
    """

    def __init__(self, value: Any) -> None:
        self.value = value


class Histogram:
    """The distribution of an array's finite values, for `tpunb.report`.

    Each shard is counted by itself, and a large one on its device, so no program is launched across hosts. Only a
    torch tensor that is still to be computed is computed first.

    Args:
        value: An array of numbers, of any shape and any sharding.

    Example:
        tpunb.report(weights=tpunb.Histogram(params["embed"]))
    """

    def __init__(self, value: Any) -> None:
        self.value = value


def flatten(metrics: Mapping[str, Any], reader: ArrayReader) -> dict[str, Any]:
    """The metrics under their full names. Images and histograms become the dicts that a run's log holds."""
    return {name: _encode(name, value, reader) for name, value in named(metrics).items()}


def named(metrics: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in _leaves(metrics):
        if name in flat:
            raise TpunbError(f"Two metrics are called {name!r}, as nested names are joined by '/'. Rename one.")
        flat[name] = value
    return flat


def _leaves(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}" if prefix else key, value


def _encode(name: str, value: Any, reader: ArrayReader) -> Any:
    if isinstance(value, Histogram):
        return _histogram(name, value.value, reader)
    if isinstance(value, Image):
        return _image(name, value.value, reader)
    return _image(name, value, reader) if _is_picture(value) else value


def _is_picture(value: Any) -> bool:
    if (shape := getattr(value, "shape", None)) is None:
        return _is_a(value, "PIL.Image", "Image") or _is_a(value, "matplotlib.figure", "Figure")
    return len(shape) == 3 and shape[2] in (3, 4) and str(getattr(value, "dtype", "")).endswith("uint8")


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a class of a library that may never have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _histogram(name: str, value: Any, reader: ArrayReader) -> dict[str, Any]:
    array = _on_devices(name, value, reader)
    if array is None:
        bins = Bins.of(HostStack(_on_host(name, value)[None]))
    else:
        bins = Bins.join(reduce_shards(Bins.of, array, distinct_shards(array)))
    return {"histogram": dataclasses.asdict(bins), "is_part": array is not None and not array.is_whole}


def _image(name: str, value: Any, reader: ArrayReader) -> dict[str, Any]:
    import PIL.Image

    if _is_a(value, "matplotlib.figure", "Figure"):
        drawn = io.BytesIO()
        value.savefig(drawn, format="png", dpi=LONGEST_SIDE / max(value.get_size_inches()))
        value = PIL.Image.open(drawn)
    if isinstance(value, PIL.Image.Image):
        picture = value.convert("RGBA" if value.has_transparency_data else "RGB")  # a copy, which may be shrunk
    else:
        picture = _from_array(name, _whole(name, value, reader))
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return {"image": base64.b64encode(file.getvalue()).decode()}


def _from_array(name: str, values: np.ndarray) -> PIL.Image.Image:
    import PIL.Image

    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (1, 3, 4))):
        raise TpunbError(
            f"The image {name!r} has shape {list(values.shape)}. Give it the shape [height, width], or "
            "[height, width, channels] with 1, 3 or 4 channels."
        )
    if values.dtype.kind == "c":
        raise TpunbError(f"The image {name!r} has complex numbers. Report their magnitudes, scaled to at most 1.")
    white = 255 if "int" in values.dtype.name else 1
    levels = np.nan_to_num(values.astype(np.float64)).clip(0, white) * (255 / white)
    pixels = levels.round().astype(np.uint8)
    return PIL.Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)


def _whole(name: str, value: Any, reader: ArrayReader) -> np.ndarray:
    if (array := _on_devices(name, value, reader)) is None:
        return _on_host(name, value)
    if not array.is_whole:
        raise TpunbError(
            f"The image {name!r} is sharded across hosts, so no host has all of it. Replicate it first, or report "
            "one of this host's shards."
        )
    whole = np.empty(array.shape, array.dtype)
    for index, piece in array.pieces():
        whole[index] = piece
    return whole


def _on_devices(name: str, value: Any, reader: ArrayReader) -> DeviceArray | None:
    return None if reader.as_array(value) is None else concrete(reader, value, f"The metric {name!r}")


def _on_host(name: str, value: Any) -> np.ndarray:
    if _is_a(value, "torch", "Tensor"):  # NumPy can't take one that has a gradient, or is of bfloat16
        value = value.detach().float() if value.is_floating_point() else value
    try:
        values = np.asarray(value)
    except (TypeError, ValueError):  # a tracer, or rows of different lengths
        values = np.asarray(None)
    if not is_numpy_numbers(values):
        raise TpunbError(
            f"The metric {name!r} wraps a {type(value).__name__}, which is no array of numbers. Wrap one array, "
            "outside any jitted function."
        )
    return values
