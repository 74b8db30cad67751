"""Copies a value on one rank, with no vote. A small one goes into its record, and a large one into the vault."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tpunb.protection.assembly import Assembler
from tpunb.protection.series import Series, bytes_of, piece_at
from tpunb.protection.sharing.links import Link
from tpunb.protection.snapshots import Mutable, Snapshot, essence_of
from tpunb.protection.workshop import workshop_of
from tpunb.runtime.context import Runtime
from tpunb.transport.serialization import remember_source
from tpunb.transport.vault import VaultLink

SMALL_BYTES = 1 << 20
_RECORDS_BYTES = 64 << 20  # the controller holds this much for all ranks of a run
_LEAST_FOR_A_RANK = 256 << 10
_FILLER = 0xFF  # makes NaNs, so that numbers which come from a blank can't pass for real ones


class _Piece(NamedTuple):
    digest: str
    nbytes: int


@dataclass
class Kept:
    """One rank's part of a value. Each piece is in `contents`, or is in the vault, or is known only by its digest."""

    pickle: list[_Piece]  # its body, and then its buffers
    arrays: list[dict[Hashable, _Piece]]
    outline: list[Mutable]
    sources: dict[str, list[str]]
    links: tuple[Link, ...]
    essence: str
    contents: dict[str, bytes] = field(default_factory=dict)
    shortage: str = ""  # why the vault has not got it

    @property
    def digests(self) -> set[str]:
        return {piece.digest for piece in (*self.pickle, *(one for array in self.arrays for one in array.values()))}

    @property
    def numbers(self) -> tuple:
        """Is equal for values whose arrays are."""
        return self.pickle[1:], self.arrays

    @property
    def is_small(self) -> bool:
        """It outlives the hosts' machines."""
        return self.digests <= self.contents.keys()

    @property
    def has_blank(self) -> bool:
        """All of it but the numbers on the devices outlives the hosts' machines."""
        return bool(self.arrays) and all(piece.digest in self.contents for piece in self.pickle)


class Keeper:
    """`series` names its part of the vault. Without one, it keeps only small values."""

    def __init__(self, runtime: Runtime, series: str | None = None) -> None:
        self._runtime, self._series, self.around = runtime, series, workshop_of(runtime).around
        self._room = max(_RECORDS_BYTES // len(runtime.hosts), _LEAST_FOR_A_RANK)

    @contextlib.contextmanager
    def _vault(self) -> Iterator[Callable[[], VaultLink]]:
        """It is opened only if it is used."""
        with contextlib.ExitStack() as stack:
            opened: list[VaultLink] = []

            def vault() -> VaultLink:
                if not opened:
                    assert self._series
                    opened.append(stack.enter_context(contextlib.closing(self._runtime.blobs.open_vault(self._series))))
                    opened[0].hold()
                return opened[0]

            yield vault

    def size_of(self, snapshot: Snapshot) -> int:
        return _pickled_bytes(snapshot) + sum(map(self.around.backend.local_bytes, snapshot.arrays))

    def keep(self, value: Any, snapshot: Snapshot, uses_vault: bool = True) -> Kept:
        limit = min(SMALL_BYTES, self._room) if self._series else SMALL_BYTES
        is_small = self.size_of(snapshot) <= limit
        essence = essence_of(value, snapshot, self.around)
        kept = Kept([], [], snapshot.outline, snapshot.sources, snapshot.links, xxhash.xxh3_128_hexdigest(essence))
        if self._series and uses_vault and not is_small:
            series = Series(self._series, self._runtime.blobs, self.around, self._runtime.ranks_on_machine)
            kept.shortage = series.shortage({"": snapshot})
        with self._vault() as vault:

            def store(data: memoryview, is_in_record: bool) -> _Piece:
                piece = _Piece(xxhash.xxh3_128_hexdigest(data), data.nbytes)
                if is_in_record:
                    kept.contents[piece.digest] = bytes(data)
                elif self._series and uses_vault and not kept.shortage:
                    vault().put_piece(piece.digest, data)
                return piece

            parts = memoryview(snapshot.body), *snapshot.buffers
            kept.pickle = [store(part, _pickled_bytes(snapshot) <= limit) for part in parts]
            for array in snapshot.arrays:  # one by one, as what has been read may stay in memory with its shard
                (shards,) = self.around.backend.shards_of([array], False)
                kept.arrays.append({place: store(bytes_of(read()), is_small) for place, read in shards.items()})
        self._room -= sum(map(len, kept.contents.values()))
        return kept

    def has(self, kept: Kept) -> bool:
        with self._vault() as vault:
            return kept.is_small or kept.digests - kept.contents.keys() <= vault().digests()

    def maker(self, kept: Kept, assembler: Assembler, present: Any, is_blank: bool = False) -> Callable[[], Any]:
        """Gives a function that makes the value. It will replace `present`, which may be freed first."""
        load = assembler.prepare(present, kept.outline)
        for filename, lines in kept.sources.items():
            remember_source(filename, lines)

        def make() -> Any:
            with self._vault() as vault:

                def read(piece: _Piece) -> np.ndarray:
                    if piece.digest in kept.contents:
                        return np.frombuffer(kept.contents[piece.digest], np.uint8).copy()
                    return np.full(piece.nbytes, _FILLER, np.uint8) if is_blank else vault().get_piece(piece.digest)

                def build(number: int, description: Any) -> Any:
                    pieces = kept.arrays[number]
                    return self.around.backend.build(description, lambda place: read(piece_at(pieces, place)))

                body, *buffers = map(read, kept.pickle)
                return load(body.tobytes(), buffers, build)

        return make


def _pickled_bytes(snapshot: Snapshot) -> int:
    return len(snapshot.body) + sum(buffer.nbytes for buffer in snapshot.buffers)
