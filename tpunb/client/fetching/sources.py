"""The hosts' side of a fetch: lists, compares and reads their files through the agents."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tpunb.client.display.progress import Progress
from tpunb.client.session import transfers
from tpunb.client.session.session import Session
from tpunb.files import reading
from tpunb.files.listing import Listing
from tpunb.files.reading import End, Outcome, Span
from tpunb.model.hosts import Hosts
from tpunb.model.units import format_bytes
from tpunb.protocol.files import DigestSpans, FileCall, ListFiles, ReadFiles
from tpunb.protocol.notebook import AskAgent
from tpunb.protocol.requests import blob_owner, new_id
from tpunb.transport.serialization import unwrap

_PART_FILES = 1000
_VALUE_BYTES = 1024
_CALL_SECONDS = 120.0
_HOSTS_AT_ONCE = 16
Result = TypeVar("Result")


@dataclass(frozen=True)
class Copy:
    """One host's copy of a file, as it was listed."""

    host: int
    name: str  # its path from the listing's root
    path: str
    size: int


def copies_in(listings: dict[int, Listing]) -> dict[str, list[Copy]]:
    """The copies of each file. Of hosts that share a disk, the first stands for all."""
    found, disks = defaultdict(list), set()
    for host, listing in listings.items():
        if listing.root_id not in disks:
            disks.add(listing.root_id)
            for name, size in listing.sizes.items():
                found[name].append(Copy(host, name, os.path.join(listing.root, name), size))
    return found


class Sources:
    def __init__(self, session: Session, hosts: Hosts, progress: Progress) -> None:
        session.refresh()
        self._session, self._progress = session, progress
        ranks = session.ranks(hosts) or range(len(session.info.hosts))
        self._ranks = {session.info.hosts[rank].host: rank for rank in ranks}  # one rank stands for each host
        self._digests: dict[tuple[int, Span], int | None] = {}
        self.are_all_hosts = len(self._ranks) == len({host.host for host in session.info.hosts})

    def _ask(self, host: int, call: FileCall[Result]) -> Result:
        return self._session.remote.call(
            AskAgent(self._ranks[host], call, _CALL_SECONDS), patience=_CALL_SECONDS + 5, is_slow=True
        )

    def _on_hosts(self, hosts: Iterable[int], work: Callable[[int], Result]) -> dict[int, Result]:
        hosts = sorted(hosts)
        with ThreadPoolExecutor(_HOSTS_AT_ONCE, "tpunb-download") as pool:
            return dict(zip(hosts, pool.map(work, hosts)))

    def list_files(self, path: str) -> dict[int, Listing]:
        self._progress.stage("Listing")
        answers = self._on_hosts(self._ranks, lambda host: self._ask(host, ListFiles(path)))
        return {host: listing for host, listing in answers.items() if listing}

    def versions(self, copies: dict[str, list[Copy]]) -> dict[str, list[Copy]]:
        """For each name, one copy of each different content.

        Hosts that write the same log are never at the same line. So if all copies are starts of one, that is the file.
        """
        several = {name: (max(alike, key=lambda c: c.size), alike) for name, alike in copies.items() if len(alike) > 1}
        self._digest(
            "Comparing the hosts' files",
            ((one, copy.size) for longest, alike in several.values() for copy in alike for one in (copy, longest)),
        )
        short = [copy for longest, alike in several.values() for copy in alike if _may_be_value(copy, longest)]
        self._digest_spans("Comparing the hosts' files", ((copy.host, _last_byte(copy)) for copy in short))
        values = {copy.name for copy in short if self._digests[copy.host, _last_byte(copy)] != reading.NEWLINE_DIGEST}
        versions = dict(copies)
        for name, (longest, alike) in several.items():
            starts = (self._digests_of(copy, copy.size) == self._digests_of(longest, copy.size) for copy in alike)
            if name not in values and all(starts):
                versions[name] = [longest]
            else:
                distinct: dict[object, Copy] = {}
                for copy in alike:
                    distinct.setdefault((copy.size, *self._digests_of(copy, copy.size)), copy)
                versions[name] = list(distinct.values())
        return versions

    def present(self, plan: dict[Path, Copy]) -> set[Path]:
        """The files of the plan that this machine has already."""
        similar = {local: copy for local, copy in plan.items() if local.is_file() and local.stat().st_size == copy.size}
        self._digest("Comparing with local files", ((copy, copy.size) for copy in similar.values()))
        return {
            local
            for local, copy in similar.items()
            if self._digests_of(copy, copy.size) == list(map(reading.digest, reading.spans_of(str(local), copy.size)))
        }

    def _digests_of(self, copy: Copy, size: int) -> list[int | None]:
        return [self._digests[copy.host, span] for span in reading.spans_of(copy.path, size)]

    def _digest(self, stage: str, starts: Iterable[tuple[Copy, int]]) -> None:
        """Has the hosts hash the first bytes of these copies."""
        self._digest_spans(
            stage, ((copy.host, span) for copy, size in starts for span in reading.spans_of(copy.path, size))
        )

    def _digest_spans(self, stage: str, wanted: Iterable[tuple[int, Span]]) -> None:
        by_host: dict[int, dict[Span, None]] = defaultdict(dict)
        for host, span in wanted:
            if (host, span) not in self._digests:
                by_host[host][span] = None
        done, total = 0, sum(span.size for spans in by_host.values() for span in spans)
        for turn in itertools.zip_longest(*map(_batches, by_host.values())):
            self._progress.stage(stage, f"{format_bytes(done)} of {format_bytes(total)}")
            done += self._digest_batches({host: batch for host, batch in zip(by_host, turn) if batch})

    def _digest_batches(self, batches: dict[int, list[Span]]) -> int:
        """Has each host read one batch. Returns how many bytes that was."""
        answers = self._on_hosts(batches, lambda host: self._ask(host, DigestSpans(batches[host])))
        for host, digests in answers.items():
            self._digests |= {(host, span): digest for span, digest in zip(batches[host], digests)}
        return sum(span.size for batch in batches.values() for span in batch)

    def download(self, places: dict[Copy, Path]) -> dict[Copy, Outcome]:
        """Writes each copy to its place, as it is now and not as it was listed."""
        by_host: dict[int, dict[str, Copy]] = defaultdict(dict)
        for copy in places:
            by_host[copy.host][copy.path] = copy
        outcomes, done, total = {}, 0, sum(copy.size for copy in places)
        with self._blob_owner() as owner:
            for host, copies in by_host.items():
                for items in self._read(host, list(copies), owner):
                    for item in items:
                        if isinstance(item, End):
                            outcomes[copies[item.path]] = item.outcome
                        else:
                            with places[copies[item.path]].open("ab" if item.start else "wb") as file:
                                done += file.write(item.data)
                    self._progress.stage("Copying", f"{format_bytes(min(done, total))} of {format_bytes(total)}")
        return outcomes

    def _read(self, host: int, paths: Sequence[str], owner: str) -> Iterator[list[reading.Piece | End]]:
        numbers = itertools.count()
        for start in range(0, len(paths), _PART_FILES):
            batch, has_more = list(paths[start : start + _PART_FILES]), True
            while has_more:
                blob = self._ask(host, ReadFiles(batch, owner, next(numbers)))
                (parcel,) = transfers.download(self._session.remote, self._session.info, [blob])
                assert parcel
                (items, has_more), batch = unwrap(parcel), []
                yield items

    @contextlib.contextmanager
    def _blob_owner(self) -> Iterator[str]:
        fetch_id = new_id()
        try:
            yield blob_owner(self._session.remote.session_id, fetch_id)
        except BaseException:
            self._session.abandon(fetch_id)
            raise


def _may_be_value(copy: Copy, longest: Copy) -> bool:
    """Unless it ends a line, such a copy is no start of a log: 0.9 is not the start of 0.95."""
    return 0 < copy.size < min(longest.size, _VALUE_BYTES)


def _last_byte(copy: Copy) -> Span:
    return Span(copy.path, copy.size - 1, 1)


def _batches(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Groups one host's spans, so that small files don't take a call each."""
    batch: list[Span] = []
    size = 0
    for span in spans:
        if size + span.size > reading.PART_BYTES or len(batch) == _PART_FILES:
            yield batch
            batch, size = [], 0
        batch.append(span)
        size += span.size
    if batch:
        yield batch
