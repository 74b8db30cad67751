"""The vault: where an agent keeps copies of its worker's values, so that they outlive the worker.

A *version* is one rank's part of one copy of one value. Its bytes are *pieces*, which are named by their contents, so
that versions share what has not changed, even across series. All of it is the agent's ordinary memory, and so ends with
the agent.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpunb.model.errors import TpunbError
from tpunb.transport.link import Link
from tpunb.transport.messages import Call


class VersionId(NamedTuple):
    """It is the same on all ranks. The versions of one copy have one serial number, and a later copy a greater one."""

    serial: int
    name: str


@dataclass(frozen=True)
class Version:
    id: VersionId
    maker: str  # stands for the cell or the run that gave the value
    step: int | None
    content: str  # the piece that says how the others make up the value
    has_nan: bool
    nbytes: int
    taken: float  # by `time.monotonic`, which a machine's processes share
    label: str = ""  # whatever its series wants to know without reading it
    essence: str = ""  # equal for versions that hold the same
    source: str = ""  # where the value is from, in words for the user


@dataclass(frozen=True)
class Listing:
    """The versions of one series: the protected variables, or the states of one directory of checkpoints."""

    versions: list[Version]  # the newest first
    nbytes: int
    now: float


@dataclass(frozen=True)
class OpenVault:
    """Has the link carry the messages below from now on."""


@dataclass(frozen=True)
class ListVersions(Call[dict[str, Listing]]):
    """Gives each series' listing. The controller sends this to agents too."""


@dataclass(frozen=True)
class ReleaseSeries:
    """From the controller to an agent: frees a series that was held."""

    series: str


@dataclass(frozen=True)
class _HoldSeries(Call[None]):
    series: str


@dataclass(frozen=True)
class _ListPieces(Call[set[str]]):
    series: str


@dataclass(frozen=True)
class _PutPiece:
    series: str
    digest: str
    nbytes: int  # which follow


@dataclass(frozen=True)
class _GetPiece(Call[int]):
    series: str
    digest: str


@dataclass(frozen=True)
class _PutVersions(Call[None]):
    series: str
    versions: Sequence[tuple[Version, frozenset[str]]]  # each with all its pieces


@dataclass(frozen=True)
class _DropVersions(Call[None]):
    series: str
    ids: Collection[VersionId] | None


@dataclass
class _Series:
    versions: dict[VersionId, tuple[Version, frozenset[str]]] = field(default_factory=dict)
    pieces: dict[str, np.ndarray] = field(default_factory=dict)
    is_held: bool = False  # its pieces stay without versions, as the controller has the records of them

    def drop_unused_pieces(self) -> None:
        if self.is_held:
            return
        used = set().union(*(pieces for _, pieces in self.versions.values()))
        self.pieces = {digest: piece for digest, piece in self.pieces.items() if digest in used}


class Vault:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._series: defaultdict[str, _Series] = defaultdict(_Series)
        self._lock = threading.Lock()

    def listings(self) -> dict[str, Listing]:
        """A piece that series share counts for the first of them."""
        listings, counted = {}, set[str]()
        with self._lock:
            for name, series in self._series.items():
                if series.pieces:
                    versions = [series.versions[key][0] for key in sorted(series.versions, reverse=True)]
                    nbytes = sum(piece.nbytes for digest, piece in series.pieces.items() if digest not in counted)
                    listings[name] = Listing(versions, nbytes, time.monotonic())
                    counted.update(series.pieces)
        return listings

    def release(self, series: str) -> None:
        with self._lock:
            self._series.pop(series, None)

    def drop_unfinished(self) -> None:
        """Frees what a worker that has ended was still sending."""
        with self._lock:
            for series in self._series.values():
                series.drop_unused_pieces()

    def serve(self, link: Link) -> None:
        """Returns only by raising, as when the link is closed."""
        while True:
            match link.receive():
                case _PutPiece(series, digest, nbytes):
                    piece = np.empty(nbytes, np.uint8)
                    link.read_into(piece.data)
                    with self._lock:
                        twins = (one.pieces[digest] for one in self._series.values() if digest in one.pieces)
                        piece = next(twins, piece)
                        self._series[series].pieces[digest] = piece
                    link.send(None)
                case _GetPiece(series, digest):
                    piece = self._piece(series, digest)
                    link.send(piece.nbytes)
                    link.sock.sendall(piece.data)
                case ListVersions():
                    link.send(self.listings())
                case message:
                    with self._lock:
                        answer = _obey(self._series[message.series], message)
                    link.send(answer)

    def _piece(self, series: str, digest: str) -> np.ndarray:
        with self._lock:
            if digest not in self._series[series].pieces:
                raise TpunbError("That copy has been dropped meanwhile. %tpu_protect lists those that there are.")
            return self._series[series].pieces[digest]


def _obey(series: _Series, message: object) -> set[str] | None:
    match message:
        case _ListPieces():
            return set(series.pieces)
        case _HoldSeries():
            series.is_held = True
        case _PutVersions(_, versions):
            if not all(pieces <= series.pieces.keys() for _, pieces in versions):
                raise TpunbError("a part of it was dropped while the rest was copied")
            series.versions |= {version.id: (version, pieces) for version, pieces in versions}
        case _DropVersions(_, ids):
            series.versions = {key: one for key, one in series.versions.items() if ids is not None and key not in ids}
            series.drop_unused_pieces()
    return None


class VaultLink:
    """A worker's use of one series in its agent's vault. It is for one thread."""

    def __init__(self, link: Link, series: str) -> None:
        self._link, self._series = link, series
        link.send(OpenVault())

    def listings(self) -> dict[str, Listing]:
        return self._link.call(ListVersions())

    def digests(self) -> set[str]:
        return self._link.call(_ListPieces(self._series))

    def hold(self) -> None:
        """Has the pieces stay until the controller releases the series."""
        self._link.call(_HoldSeries(self._series))

    def put_piece(self, digest: str, data: memoryview) -> None:
        self._link.send(_PutPiece(self._series, digest, data.nbytes))
        self._link.sock.sendall(data)
        self._link.receive()

    def get_piece(self, digest: str) -> np.ndarray:
        piece = np.empty(self._link.call(_GetPiece(self._series, digest)), np.uint8)
        self._link.read_into(piece.data)
        return piece

    def put_versions(self, versions: Sequence[tuple[Version, frozenset[str]]]) -> None:
        """The vault takes all of them or none."""
        self._link.call(_PutVersions(self._series, versions))

    def drop(self, ids: Collection[VersionId] | None) -> None:
        """Drops these versions, or all, and every piece that no version uses."""
        self._link.call(_DropVersions(self._series, ids))

    def close(self) -> None:
        self._link.close()
