"""One rank's side of a series of copies: making its part, agreeing on which copies are whole, and reading one back.

A copy is whole once every rank's vault has its part. Nothing else records that, so a crash at any moment leaves nothing
to repair: the ranks compare their vaults, and drop what is not in all of them.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from tpunb.backends.capabilities import Shards
from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError
from tpunb.model.units import format_bytes
from tpunb.process.background import start_thread
from tpunb.process.machine import memory
from tpunb.protection.assembly import Assembler
from tpunb.protection.nans import has_nan
from tpunb.protection.sharing.links import Link
from tpunb.protection.snapshots import Mutable, Snapshot
from tpunb.protection.surroundings import Surroundings
from tpunb.transport.blobs import LocalBlobs
from tpunb.transport.serialization import remember_source
from tpunb.transport.vault import Version, VersionId

SHARE_VARIABLE = "TPUNB_COPIES_SHARE"
_SHARE = 0.5  # of the memory that a host would have free without the copies
_SENDERS = max(1, min(8, (os.cpu_count() or 1) // 4))

Piece = TypeVar("Piece")
Keep = Callable[[list[Version]], list[Version]]  # picks among the versions of one name, which have the newest first


class Entry(NamedTuple):
    """One value of a copy, with what its `Version` will say of it."""

    snapshot: Snapshot
    maker: str = ""
    step: int | None = None
    label: str = ""
    source: str = ""


class _Stored(NamedTuple):
    """One array in the vault."""

    pieces: tuple[tuple[Hashable, str], ...]  # the place of each distinct shard, with its digest
    nbytes: int
    has_nan: bool


class _Content(NamedTuple):
    """What a version's own piece holds."""

    body: bytes
    buffers: list[str]
    arrays: list[_Stored]
    outline: list[Mutable]
    sources: dict[str, list[str]]
    links: tuple[Link, ...]

    @property
    def digests(self) -> list[str]:
        return [*self.buffers, *(digest for stored in self.arrays for _, digest in stored.pieces)]


@dataclass
class Settled:
    """What all ranks know after comparing their vaults."""

    versions: dict[str, list[Version]] = field(default_factory=dict)  # the whole ones by name, with the newest first
    accepted: set[VersionId] = field(default_factory=set)  # those, and any that only repeated the one before
    failures: dict[str, str] = field(default_factory=dict)  # why the latest copy lacks these names, if a rank knows


@contextlib.contextmanager
def _noting_failure(names: Iterable[str], failures: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.update(dict.fromkeys(names, str(error) or type(error).__name__))


def bytes_of(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _share() -> float:
    text = os.environ.get(SHARE_VARIABLE, str(_SHARE))
    with contextlib.suppress(ValueError):  # it is no number
        if 0 <= float(text) <= 1:
            return float(text)
    raise TpunbError(f"{SHARE_VARIABLE} is {text!r}. Set it to a number from 0 to 1, such as 0.7.")


class Series:
    def __init__(self, name: str, blobs: LocalBlobs, around: Surroundings, ranks_on_machine: int) -> None:
        self.name, self._blobs, self._around, self._neighbours = name, blobs, around, ranks_on_machine
        self._sending: Future[dict[str, str]] | None = None  # which gives the failures by name
        self._next_serial = self._held_bytes = 0
        self._present: set[str] = set()  # the digests in the vault
        self._arrays: dict[str, dict[Hashable, _Stored]] = {}  # of each name's latest copy, by their marks

    def _vault(self) -> contextlib.closing:
        return contextlib.closing(self._blobs.open_vault(self.name))

    def wait(self) -> None:
        """Returns once this rank has sent its part of the latest copy, or has failed to."""
        while self._sending and not self._sending.done():
            with contextlib.suppress(TimeoutError):  # in slices, so that an interrupt is noticed
                self._sending.exception(0.1)

    def settle(self, peers: Peers, keep: Keep) -> Settled:
        """Finds the copies that are whole, and drops all but those that `keep` picks. All ranks call this."""
        self.wait()
        failures, self._sending = self._sending.result() if self._sending else {}, None
        with self._vault() as vault:
            listing = vault.listings().get(self.name)
            own = {version.id: version for version in listing.versions} if listing else {}
            answers = peers.tally((tuple(failures.items()), _as_vote(own.values())))
            settled = _agree(own, answers, keep)
            self._next_serial = 1 + max([self._next_serial - 1, *(key[0] for _, vote in answers for key, *_ in vote)])
            self.wait()  # for a copy that was begun while the vote was held
            kept = {version.id for versions in settled.versions.values() for version in versions}
            for repeat in sorted(settled.accepted - kept):
                _renew(vault, own[repeat], own, settled.versions.get(repeat.name, []))
            vault.drop(own.keys() - kept)
            self._present = vault.digests()
            self._held_bytes = sum(listing.nbytes for listing in vault.listings().values())
        return settled

    def take_serial(self) -> int:
        """A number that is higher than that of any copy so far, and the same on all ranks."""
        self._next_serial += 1
        return self._next_serial - 1

    def drop(self) -> None:
        self.wait()
        with self._vault() as vault:
            vault.drop(None)

    def _find_stored(self, name: str, array: Any) -> _Stored | None:
        stored = self._arrays.get(name, {}).get(self._around.backend.mark_of(array))
        return stored if stored and all(digest in self._present for _, digest in stored.pieces) else None

    def _limit(self) -> float:
        return _share() * (memory.measure().available / self._neighbours + self._held_bytes)

    def _changed_bytes(self, name: str, snapshot: Snapshot) -> int:
        changed = (array for array in snapshot.arrays if not self._find_stored(name, array))
        return sum(map(self._around.backend.local_bytes, changed))

    def _has_room_twice(self, snapshots: Mapping[str, Snapshot]) -> bool:
        """A copy that overlaps is first made in this process, for JAX in pinned memory, and then in the vault."""
        needed = sum(self._changed_bytes(name, one) + sum(map(len, one.buffers)) for name, one in snapshots.items())
        return self._held_bytes + 2 * needed <= self._limit()

    def note_freed(self, nbytes: int) -> None:
        """Other series have been dropped since `settle`."""
        self._held_bytes -= nbytes

    def shortage(self, snapshots: Mapping[str, Snapshot], freed: int = 0) -> str:
        """Says why a copy of these has no room once `freed` bytes are gone, or is empty. Call it after `settle`."""
        limit, held = self._limit(), self._held_bytes - freed
        needed = 0
        for name, snapshot in snapshots.items():
            needed += len(snapshot.body) + self._changed_bytes(name, snapshot)
            buffers = [buffer for buffer in snapshot.buffers if buffer.nbytes]
            if sum(buffer.nbytes for buffer in buffers) < limit < held + needed + sum(map(len, buffers)):
                buffers = [one for one in buffers if xxhash.xxh3_128_hexdigest(one) not in self._present]
            needed += sum(buffer.nbytes for buffer in buffers)
        if held + needed <= limit:
            return ""
        return (
            f"it needs {format_bytes(needed)} on a host where copies take {format_bytes(self._held_bytes)} already, "
            f"and may take {format_bytes(limit)}, which is {_share() * 100:.3g}% of its free memory"
        )

    def begin(self, entries: Mapping[str, Entry], overlaps: bool, before_end: Callable[[], None] | None = None) -> int:
        """Starts to send a copy, and returns its serial number. Call it after `settle`, on all ranks.

        With `overlaps`, the values may be changed or donated as soon as this returns. Otherwise `wait` first.
        A rank that has no room to hold them meanwhile returns only when it has sent them.
        The sending thread calls `before_end` just before this rank's part begins to count.
        A value that can't be read is left out, and the next `settle` says why.
        """
        serial, parts, failures = self.take_serial(), {}, dict[str, str]()
        must_wait = overlaps and not self._has_room_twice({name: one.snapshot for name, one in entries.items()})
        for name, entry in entries.items():
            with _noting_failure([name], failures):
                parts[name] = self._prepare_part(VersionId(serial, name), entry, overlaps and not must_wait)
        self._sending = sending = Future[dict[str, str]]()

        def send() -> None:
            versions = {}
            try:
                for name in list(parts):
                    with _noting_failure([name], failures):
                        versions[name] = self._send_part(*parts.pop(name))
                with _noting_failure(versions, failures), self._vault() as vault:
                    if versions and before_end:
                        before_end()
                    vault.put_versions(list(versions.values()))
            finally:
                sending.set_result(failures)

        start_thread("copy", send)
        if must_wait:
            self.wait()
        return serial

    def _prepare_part(self, key: VersionId, entry: Entry, overlaps: bool) -> tuple:
        """Gives the arguments of `_send_part`."""
        snapshot, backend = entry.snapshot, self._around.backend
        marks = [backend.mark_of(array) for array in snapshot.arrays]
        known = [self._find_stored(key.name, array) for array in snapshot.arrays]
        fresh = iter(backend.shards_of([a for a, stored in zip(snapshot.arrays, known) if not stored], overlaps))
        buffers = [memoryview(bytes(one)) if overlaps else one for one in snapshot.buffers]
        is_nan = any(map(has_nan, snapshot.host_arrays))
        essence = xxhash.xxh3_128_hexdigest(snapshot.essence or snapshot.body)
        version = Version(key, entry.maker, entry.step, "", is_nan, 0, time.monotonic(), entry.label, essence)
        version = replace(version, source=entry.source)
        content = _Content(snapshot.body, [], [], snapshot.outline, snapshot.sources, snapshot.links)
        return version, content, buffers, marks, [stored or next(fresh) for stored in known]

    def _send_part(
        self, version: Version, content: _Content, buffers: list[memoryview], marks: list[Hashable], arrays: list[Any]
    ) -> tuple[Version, frozenset[str]]:
        """Each of `arrays` is stored already, or is its shards, which are freed as they are sent."""

        def send_every_nth(first: int) -> None:
            with self._vault() as vault:
                for position in range(first, len(arrays), _SENDERS):
                    if not isinstance(arrays[position], _Stored):
                        arrays[position] = self._send_array(vault, arrays[position])

        with ThreadPoolExecutor(_SENDERS, "tpunb-copy") as pool:
            list(pool.map(send_every_nth, range(min(_SENDERS, len(arrays)))))
        with self._vault() as vault:
            content = content._replace(buffers=[self._send(vault, buffer) for buffer in buffers], arrays=arrays)
            own = self._send(vault, memoryview(pickled := pickle.dumps(content)))
        self._arrays[version.id.name] = dict(zip(marks, arrays))
        nbytes = len(pickled) + sum(map(len, buffers)) + sum(stored.nbytes for stored in arrays)
        digests = content.digests
        essence = xxhash.xxh3_128_hexdigest(" ".join([version.essence, *digests]).encode())
        is_nan = version.has_nan or any(one.has_nan for one in arrays)
        return replace(version, content=own, nbytes=nbytes, has_nan=is_nan, essence=essence), frozenset([own, *digests])

    def _send_array(self, vault: Any, shards: Shards) -> _Stored:
        pieces, nbytes, is_nan = [], 0, False
        for place, read in shards.items():
            values = read()
            pieces.append((place, self._send(vault, bytes_of(values))))
            nbytes, is_nan = nbytes + values.nbytes, is_nan or has_nan(values)
        return _Stored(tuple(pieces), nbytes, is_nan)

    def _send(self, vault: Any, data: memoryview) -> str:
        if (digest := xxhash.xxh3_128_hexdigest(data)) not in self._present:
            vault.put_piece(digest, data)
            self._present.add(digest)
        return digest

    def links_of(self, version: Version) -> tuple[Link, ...]:
        with self._vault() as vault:
            return pickle.loads(vault.get_piece(version.content)).links

    @contextlib.contextmanager
    def reading(self, version: Version, assembler: Assembler, present: Any) -> Iterator[Callable]:
        """Gives a function that makes the version's value. It will replace `present`, which may be freed first."""
        with self._vault() as vault:
            content: _Content = pickle.loads(vault.get_piece(version.content))
            load = assembler.prepare(present, content.outline)
            del present
            for filename, lines in content.sources.items():
                remember_source(filename, lines)
            stored = self._arrays[version.id.name] = {}

            def build(number: int, description: Any) -> Any:
                digests = dict(content.arrays[number].pieces)
                array = self._around.backend.build(description, lambda place: vault.get_piece(piece_at(digests, place)))
                stored[self._around.backend.mark_of(array)] = content.arrays[number]
                return array

            yield lambda: load(content.body, [vault.get_piece(digest) for digest in content.buffers], build)


def piece_at(digests: Mapping[Hashable, Piece], place: Hashable) -> Piece:
    if place not in digests:
        raise TpunbError("this host now has other shards of it than it had. Restore a checkpoint from the disk")
    return digests[place]


def _renew(vault: Any, repeat: Version, own: Mapping[VersionId, Version], kept: list[Version]) -> None:
    """Gives a version the content of one that has repeated it, which knows better what the value shares with others."""
    before = max(key for key in own if key.name == repeat.id.name and key < repeat.id)
    for position, version in enumerate(kept):
        if version.id == before and version.content != repeat.content:
            pieces = frozenset([repeat.content, *pickle.loads(vault.get_piece(repeat.content)).digests])
            vault.put_versions([(replace(own[before], content=repeat.content), pieces)])
            kept[position] = replace(version, content=repeat.content)


def _as_vote(versions: Any) -> tuple[tuple[tuple[int, str], bool, bool], ...]:
    """For each version, its id, whether it has NaNs, and whether it only repeats the one before."""
    vote, latest = [], dict[str, tuple]()
    for version in sorted(versions, key=lambda version: version.id):
        same = version.essence, version.label
        vote.append(((version.id.serial, version.id.name), version.has_nan, latest.get(version.id.name) == same))
        latest[version.id.name] = same
    return tuple(vote)


def _agree(own: Mapping[VersionId, Version], answers: Mapping[Any, int], keep: Keep) -> Settled:
    votes = [{VersionId(*key): facts for key, *facts in vote} for _, vote in answers]
    whole = sorted(set(own).intersection(*votes), reverse=True)
    by_name: dict[str, list[Version]] = {}
    repeats = set()
    for key in whole:
        older = {max((one for one in vote if one.name == key.name and one < key), default=None) for vote in votes}
        if len(older) == 1 and all(vote[key][1] for vote in votes):
            repeats.add(key)
        else:
            by_name.setdefault(key.name, []).append(replace(own[key], has_nan=any(vote[key][0] for vote in votes)))
    kept = {name: keep(versions) for name, versions in by_name.items()}
    accepted = repeats | {version.id for versions in kept.values() for version in versions}
    return Settled(kept, accepted, {name: why for failures, _ in answers for name, why in failures})
