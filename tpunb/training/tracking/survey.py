"""Looks for the scalars in a frame's variables, to say which could be tracked."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tpunb.arrays.reader import DeviceArray
from tpunb.backends.base import Backend
from tpunb.runtime.frame_variables import is_plain_name
from tpunb.training.tracking.paths import Path

_DEPTH, _WIDTH, _VALUES = 3, 64, 2000
_LONGEST_TUPLE = 8


def scalars_in(variables: Mapping[str, Any], backend: Backend) -> Iterator[tuple[str, Any]]:
    """Floats and device scalars, the shortest paths first. It calls no property, and reads no array."""
    queue = deque((Path(name, name), value) for name, value in variables.items() if is_plain_name(name))
    for _ in range(_VALUES):
        if not queue:
            return
        path, value = queue.popleft()
        if issubclass(type(value), float | np.floating):
            yield path.text, value
        elif backend.lazy and backend.lazy.is_on_device(value):
            if not value.shape:
                yield path.text, weakref.ref(value)  # only one rank looks, and a live tensor is a part of its graph
        elif array := backend.arrays.as_array(value):
            if array.is_deleted or not array.is_whole:
                continue
            if not array.shape:
                yield path.text, value
            elif _has_one_number_per_device(array):
                yield path.item(0).text, value
        elif len(path.keys) < _DEPTH:
            queue += itertools.islice(_parts(path, value), _WIDTH)


def _has_one_number_per_device(array: DeviceArray) -> bool:
    """As the loss of a `pmap` has."""
    return len(array.shape) == 1 and len({str(shard.index) for shard in array.shards()}) == array.shape[0]


def _parts(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((path.item(key), part) for key, part in dict.items(value) if type(key) in (str, int))
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        yield from zip(map(path.attribute, kind._fields), value)
    elif kind is tuple and len(value) <= _LONGEST_TUPLE:
        yield from ((path.item(place), part) for place, part in enumerate(value))
    elif kind in (list, deque) and value:
        yield path.item(-1), value[-1]
    elif kind.__dictoffset__ and not issubclass(kind, type | type(inspect)):
        own = object.__getattribute__(value, "__dict__")
        yield from ((path.attribute(name), part) for name, part in own.items() if str(name)[:1].isalpha())
