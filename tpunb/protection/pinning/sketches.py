"""A quick look at a value, which tells whether it has changed. It reads no device, and keeps nothing alive."""

from __future__ import annotations

import functools
import io
import pickle
import re
import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from tpunb.arrays.shards import is_mapped_file
from tpunb.backends.base import Backend
from tpunb.protection import likeness
from tpunb.protection.series import bytes_of

SMALL_BYTES = 256 << 10
_QUICK_BYTES, _QUICK_OBJECTS = 32 << 10, 40
_SAMPLES = 1024
# These belong to their process, and their use changes them in ways that don't bear on a run's numbers.
_OPAQUE = re.compile(
    r"tpunb\.|IPython|ipywidgets|ray\.|tqdm\.|wandb\..*Run$|(?!__main__).*\.(SummaryWriter|CheckpointManager)$"
)


@dataclass
class Sketch:
    """Two sketches from one process are equal if the value is."""

    digest: int = 0  # of what is the same in any process
    identities: list[Hashable] = field(default_factory=list)  # of the parts that it doesn't look into
    arrays: list[Hashable] = field(default_factory=list)  # stands for each of those on the devices
    is_partial: bool = field(default=False, compare=False)  # the value is too large to be looked at whole
    is_quick: bool = field(default=False, compare=False)  # it may be looked at after every cell
    obstacle: str = field(default="", compare=False)  # the type of a part that can't be pickled
    has_iterator: bool = field(default=False, compare=False)  # whose changes may not show

    @property
    def is_plain(self) -> bool:
        return not (self.arrays or self.is_partial or self.obstacle)


def is_definition(value: Any) -> bool:
    """Whether it is a function, a class or a module."""
    return issubclass(type(value), type | types.ModuleType | types.FunctionType) or likeness.has_identity(value)


@functools.lru_cache(maxsize=1024)
def _is_opaque(kind: type) -> bool:
    return _OPAQUE.match(f"{kind.__module__}.{kind.__name__}") is not None


def _is_output(value: Any) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())


class _Enough(Exception):
    pass


class _Digest:
    def __init__(self, limit: float) -> None:
        self.hash, self.nbytes, self.limit = xxhash.xxh3_128(), 0, limit

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        self.nbytes += view.nbytes
        self.hash.update(view[:SMALL_BYTES] if self.nbytes > self.limit else view)
        if self.nbytes > self.limit:
            raise _Enough


class _Sketcher(pickle.Pickler):
    def __init__(self, backend: Backend, limit: float) -> None:
        self.file, self.sketch, self.objects, self._backend = _Digest(limit), Sketch(), 0, backend
        super().__init__(self.file, protocol=4)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is str or kind is types.BuiltinFunctionType and isinstance(value.__self__, types.ModuleType):
            return NotImplemented
        if is_definition(value):
            self.sketch.identities.append(id(value.__func__ if kind is types.MethodType else value))
            return str, (str(getattr(value, "__name__", "")),)
        self.objects += 1
        self.sketch.has_iterator |= hasattr(kind, "__next__") and not _is_output(value)
        try:
            return self._reduce(value)
        except _Enough:
            raise
        except Exception:
            self.sketch.identities.append(id(value))
            self.sketch.obstacle = self.sketch.obstacle or kind.__name__
            return str, (kind.__name__,)

    def _reduce(self, value: Any) -> Any:
        """Raises for what can't be copied."""
        backend = self._backend
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return self._reduce_numbers(value)
        if backend.lazy and backend.lazy.is_on_device(value):  # a look must launch nothing
            self.sketch.arrays.append(id(value))
            self.sketch.identities.append(value._version)
            return str, ()
        if backend.copying.describe_array(value) is not None:
            self.sketch.arrays.append(backend.copying.mark_of(value))
            return str, ()
        if (device := backend.copying.device_id(value)) is not None:
            return str, (device,)
        kind: type = type(value)
        if _is_opaque(kind) or (backend.compiler and backend.compiler.is_compiled(value)):
            raise TypeError
        if isinstance(value, types.MappingProxyType):
            return str, (dict(value),)
        reduced = backend.copying.reduce(value) or value.__reduce_ex__(4)
        return (str, (reduced,)) if isinstance(reduced, str) else reduced

    def _reduce_numbers(self, values: np.ndarray) -> Any:
        if is_mapped_file(values):
            raise TypeError
        description = values.shape, values.dtype.str
        if self.file.nbytes + values.nbytes > self.file.limit:
            self.sketch.is_partial, values = True, values.flat[:: values.size // _SAMPLES + 1]
        else:
            self.file.nbytes += values.nbytes
        return str, (description, xxhash.xxh3_128_digest(bytes_of(values)))


def sketch(value: Any, backend: Backend, limit: float = SMALL_BYTES) -> Sketch:
    """Looks at about `limit` bytes of the value."""
    for shares_parts in (False, True):  # which parts are shared changes by mere use, so that counts only for a cycle
        sketcher = _Sketcher(backend, limit)
        sketcher.fast, found = not shares_parts, sketcher.sketch
        try:
            sketcher.dump(value)
        except _Enough:
            found.is_partial = True
        except Exception:
            if not shares_parts:
                continue
            found.obstacle = type(value).__name__
        break
    found.digest = sketcher.file.hash.intdigest()
    found.is_quick = sketcher.file.nbytes < _QUICK_BYTES and sketcher.objects < _QUICK_OBJECTS and not found.is_partial
    if found.is_partial or found.obstacle:
        found.identities.append((id(value), len(value) if type(value) in (list, dict, set) else 0))
    return found
