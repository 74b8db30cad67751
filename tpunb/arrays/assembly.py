"""Values on their way to the notebook. Device arrays travel as pieces, and arrive as NumPy arrays."""

from __future__ import annotations

import pickle
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpunb.arrays.layout import Index
from tpunb.arrays.partial import total
from tpunb.model.errors import TpunbError
from tpunb.transport.serialization import Parcel, unpack

_arrays: ContextVar[list[np.ndarray]] = ContextVar("arrays")


def assembled(position: int, reduction: str | None = None) -> np.ndarray:
    """Stands for a device array in a pickle. An unreduced one travels as its terms, which `reduction` combines."""
    array = _arrays.get()[position]
    return total(array, reduction) if reduction else array


@dataclass
class Export:
    """One rank's share of a value: its structure, if this rank was asked for it, and array pieces."""

    structure: Parcel | None = None
    # The arrays that `assembled` counts. A key is the same on all ranks that hold a part of one.
    arrays: list[tuple[Hashable, tuple[int, ...], np.dtype]] = field(default_factory=list)
    pieces: list[tuple[Hashable, Index, np.ndarray]] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return Export._from_parcel, (self._to_parcel(),)  # as raw bytes, which suits every dtype and copies nothing

    def _to_parcel(self) -> Parcel:
        structure = self.structure or Parcel(b"", [], {})
        layout = [(key, index, piece.shape, piece.dtype) for key, index, piece in self.pieces]
        raw = [np.ascontiguousarray(piece).reshape(-1).view(np.uint8) for _, _, piece in self.pieces]
        body = pickle.dumps((bytes(structure.body), self.arrays, layout))
        return Parcel(body, [*raw, *structure.buffers], structure.sources)

    @classmethod
    def _from_parcel(cls, parcel: Parcel) -> Export:
        body, arrays, layout = pickle.loads(parcel.body)
        pieces = [
            (key, index, np.frombuffer(raw, np.uint8).view(dtype).reshape(shape))
            for (key, index, shape, dtype), raw in zip(layout, parcel.buffers)
        ]
        return cls(Parcel(body, parcel.buffers[len(layout) :], parcel.sources) if body else None, arrays, pieces)


class Assembly:
    """Puts exports together as they arrive, so that their pieces can be dropped one rank at a time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._owners: dict[int, Export] = {}
        self._shapes: dict[Hashable, tuple[int, ...]] = {}
        self._arrays: dict[Hashable, np.ndarray] = {}
        self._filled: dict[Hashable, int] = {}

    def add(self, rank: int, export: Export) -> None:
        """Takes one rank's share. The ranks that hold the structure must be added first."""
        if export.structure:
            self._owners[rank] = Export(export.structure, export.arrays)
            self._shapes |= {key: shape for key, shape, _ in export.arrays}
        for key, index, piece in export.pieces:
            if key not in self._shapes:
                continue
            if piece.shape == self._shapes[key]:
                self._arrays[key] = piece
            else:
                if key not in self._arrays:
                    self._arrays[key] = np.empty(self._shapes[key], piece.dtype)
                self._arrays[key][index] = piece
            self._filled[key] = self._filled.get(key, 0) + piece.size

    def value(self, rank: int) -> Any:
        """The whole value as that rank has it, with NumPy arrays in the place of device arrays."""
        export, arrays = self._owners[rank], []
        for key, shape, dtype in export.arrays:
            if self._filled.get(key, 0) != np.prod(shape):
                raise TpunbError(
                    f"Parts of a {dtype}{list(shape)} array in {self._name} are on hosts that didn't give "
                    "them. An array that spans hosts must be at the same place in the value on all of them."
                )
            arrays.append(self._arrays[key] if key in self._arrays else np.empty(shape, dtype))
        assert export.structure
        token = _arrays.set(arrays)
        try:
            return unpack(export.structure, self._name)
        finally:
            _arrays.reset(token)

    def values(self) -> list[Any]:
        """The whole value of each rank that gave a structure, in the order of the ranks."""
        return [self.value(rank) for rank in sorted(self._owners)]
