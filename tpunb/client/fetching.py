"""`%tpu_fetch`: copies files from the hosts to this machine."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.session import transfers
from tpunb.client.session.session import Session
from tpunb.client.sync.project import FETCHED_MARK
from tpunb.files import reading
from tpunb.files.places import refuse_url
from tpunb.files.reading import Listing, Span
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Hosts
from tpunb.model.units import count_of, format_bytes, list_some
from tpunb.protocol.files import DigestSpans, FileCall, ListFiles, ReadSpans
from tpunb.protocol.notebook import AskAgent
from tpunb.protocol.requests import blob_owner, new_id
from tpunb.transport.serialization import unwrap

PART_BYTES = 16 * 2**20  # the most that one call reads, and so what a fetch needs in memory
_PART_FILES = 1000
_CALL_SECONDS = 120.0
_HOSTS_AT_ONCE = 16
Result = TypeVar("Result")


@dataclass(eq=False)
class _Copy:
    """One host's copy of a file."""

    host: int
    name: str  # its path inside what is fetched
    path: str
    size: int
    digests: list[int] = field(default_factory=list)  # of its spans, once they are needed


def fetch(
    session: Session, path: str, dest: str | os.PathLike[str] | None, hosts: Hosts, overwrite: bool
) -> list[Path]:
    if not path or "://" in path:
        raise TpunbError(f"{path!r} is not a path on the hosts' disks. For a bucket, use its own tool, such as gcloud.")
    refuse_url(dest or "", "%tpu_fetch")
    progress = Progress(f"Fetching {path}")
    try:
        fetching = _Fetching(session, hosts, progress)
        listings = fetching.list_files(path)
        is_folder = next(iter(listings.values())).is_folder
        target = _target(path, dest, is_folder)
        copies = [
            _Copy(host, n, one.path_of(n), size) for host, one in listings.items() for n, size in one.sizes.items()
        ]
        plan = _plan(fetching.versions(copies), target)
        wanted = fetching.leave_out_present(plan)
        if not overwrite:
            _refuse_to_replace([local for local in wanted if os.path.lexists(local)])
        if wanted and is_folder and not target.exists():
            target.mkdir(parents=True)
            (target / FETCHED_MARK).touch()
        if wanted:
            fetching.download(wanted, target if is_folder else target.parent)
    except OSError as error:
        raise TpunbError(f"Can't write {error.filename}: {error.strerror}. Choose another destination.") from None
    finally:
        progress.clear()
    _summarise(plan, wanted, listings, target if is_folder or len(plan) == 1 else target.parent)
    return sorted(plan)


def _target(path: str, dest: str | os.PathLike[str] | None, is_folder: bool) -> Path:
    """The local folder or file that stands for `path`."""
    name = PurePosixPath(path).name
    if name in ("", "..", "~") and dest is None:
        raise TpunbError(f"{path} has no name to give the local copy. Say where it should go: %tpu_fetch {path} DEST.")
    target = Path(name if dest is None else os.path.expanduser(dest)).absolute()
    means_folder = dest is not None and (target.is_dir() or os.fspath(dest).endswith("/"))
    return target / name if means_folder and not is_folder else target


def _plan(versions: dict[str, list[_Copy]], target: Path) -> dict[Path, _Copy]:
    """Says which copy goes to which local path. It raises if one would land outside the target, or on another."""
    plan: dict[Path, _Copy] = {}
    for name, copies in versions.items():
        local = target / name
        if name and not local.parent.resolve().is_relative_to(target.resolve()):
            raise TpunbError(f"{local} leads out of {target}, as through a link. Choose another destination.")
        for copy in copies:
            own = local.with_name(f"{local.stem}.host-{copy.host}{local.suffix}") if len(copies) > 1 else local
            if plan.setdefault(own, copy) is not copy:
                raise TpunbError(f"Two different files would both become {own}. Fetch from one host at a time.")
    folders = {folder for local in plan for folder in local.parents}
    if clash := next((local for local in plan if local in folders or local.is_dir()), None):
        raise TpunbError(
            f"{clash} would have to be both a file and a folder. Choose other hosts or another destination."
        )
    if clash := next((folder for folder in folders if folder.is_file()), None):
        raise TpunbError(f"{clash} is a file, where a folder is needed. Choose another destination.")
    return plan


def _refuse_to_replace(paths: list[Path]) -> None:
    if paths:
        names = list_some(sorted(os.path.relpath(path) for path in paths))
        raise TpunbError(
            f"This machine already has {names}, with other contents. Nothing was written. Choose another "
            "destination, or add --overwrite."
        )


def _summarise(plan: dict[Path, _Copy], wanted: dict[Path, _Copy], listings: dict[int, Listing], target: Path) -> None:
    size = format_bytes(sum(copy.size for copy in wanted.values()))
    lines = [f"Fetched {count_of(len(wanted), 'file')} ({size}) to {os.path.relpath(target)}."]
    if len(wanted) < len(plan):
        lines.append(f"{count_of(len(plan) - len(wanted), 'file')} needed no update.")
    if renamed := sorted(local.name for local, copy in plan.items() if f".host-{copy.host}" in local.name):
        lines.append(f"Where hosts differ, each version has the number of a host that holds it: {list_some(renamed)}.")
    if skipped := sorted({listing.path_of(name) for listing in listings.values() for name in listing.skipped}):
        lines.append(f"Only plain files are fetched, so this leaves out {list_some(skipped)}.")
    frontend.write("stdout", "".join(f"{line}\n" for line in lines))


def _spans(path: str, size: int) -> list[Span]:
    return [Span(path, start, min(PART_BYTES, size - start)) for start in range(0, size, PART_BYTES)]


def _batches(copies: Iterable[_Copy]) -> Iterator[list[tuple[_Copy, Span]]]:
    """Groups the spans of one host's files, so that small files don't take a call each."""
    batch: list[tuple[_Copy, Span]] = []
    size = 0
    for copy in copies:
        for span in _spans(copy.path, copy.size):
            if size + span.size > PART_BYTES or len(batch) == _PART_FILES:
                yield batch
                batch, size = [], 0
            batch.append((copy, span))
            size += span.size
    if batch:
        yield batch


def _by_host(copies: Iterable[_Copy]) -> dict[int, list[_Copy]]:
    found = defaultdict(list)
    for copy in copies:
        found[copy.host].append(copy)
    return found


class _Fetching:
    """The calls to the hosts' agents."""

    def __init__(self, session: Session, hosts: Hosts, progress: Progress) -> None:
        session.refresh()
        self._session, self._progress = session, progress
        ranks = session.ranks(hosts) or range(len(session.info.hosts))
        self._ranks = {session.info.hosts[rank].host: rank for rank in ranks}  # one rank stands for each host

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
        listings = {host: listing for host, listing in answers.items() if listing}
        if not listings:
            raise TpunbError(f"No host has {path}. To see what they have, run %tpu !ls.")
        if len({listing.is_folder for listing in listings.values()}) > 1:
            raise TpunbError(f"{path} is a folder on some hosts and a file on others. Choose among them with --hosts.")
        return listings

    def versions(self, copies: list[_Copy]) -> dict[str, list[_Copy]]:
        """For each name, one copy of each different content."""
        alike = defaultdict(list)
        for copy in copies:
            alike[copy.name, copy.size].append(copy)
        self._digest("Comparing the hosts' files", [c for group in alike.values() if len(group) > 1 for c in group])
        versions: dict[str, dict[object, _Copy]] = defaultdict(dict)
        for copy in copies:
            versions[copy.name].setdefault((copy.size, *copy.digests), copy)
        return {name: list(found.values()) for name, found in versions.items()}

    def leave_out_present(self, plan: dict[Path, _Copy]) -> dict[Path, _Copy]:
        """The plan, without the files that this machine has already."""
        similar = {local: copy for local, copy in plan.items() if local.is_file() and local.stat().st_size == copy.size}
        self._digest("Comparing with local files", [copy for copy in similar.values() if not copy.digests])
        present = {
            local
            for local, copy in similar.items()
            if copy.digests == [reading.digest(span) for span in _spans(str(local), copy.size)]
        }
        return {local: copy for local, copy in plan.items() if local not in present}

    def _digest(self, stage: str, copies: list[_Copy]) -> None:
        by_host = _by_host(copies)
        done, total = 0, sum(copy.size for copy in copies)
        for turn in itertools.zip_longest(*map(_batches, by_host.values())):
            self._progress.stage(stage, f"{format_bytes(done)} of {format_bytes(total)}")
            done += self._digest_batches({host: batch for host, batch in zip(by_host, turn) if batch})

    def _digest_batches(self, batches: dict[int, list[tuple[_Copy, Span]]]) -> int:
        """Has each host read one batch. Returns how many bytes that was."""
        answers = self._on_hosts(batches, lambda host: self._ask(host, DigestSpans([s for _, s in batches[host]])))
        for host, digests in answers.items():
            for (copy, _), digest in zip(batches[host], digests):
                copy.digests.append(digest)
        return sum(span.size for batch in batches.values() for _, span in batch)

    def download(self, plan: dict[Path, _Copy], folder: Path) -> None:
        """No file gets its name until all have arrived."""
        folder.mkdir(parents=True, exist_ok=True)
        done, total = 0, sum(copy.size for copy in plan.values())
        if total > (free := shutil.disk_usage(folder).free):
            raise TpunbError(f"The files are {format_bytes(total)}, and {folder} has only {format_bytes(free)} free.")
        with tempfile.TemporaryDirectory(prefix=".tpunb-fetch-", dir=folder) as staging, self._blob_owner() as owner:
            staged = {copy: Path(staging, str(number)) for number, copy in enumerate(plan.values())}
            for host, copies in _by_host(plan.values()).items():
                for batch in _batches(copies):
                    self._progress.stage("Copying", f"{format_bytes(done)} of {format_bytes(total)}")
                    for (copy, _), data in zip(batch, self._read(host, [span for _, span in batch], owner)):
                        with staged[copy].open("ab") as file:
                            done += file.write(data)
            for local, copy in plan.items():
                staged[copy].touch()  # an empty file has no span
                local.parent.mkdir(parents=True, exist_ok=True)
                staged[copy].replace(local)

    def _read(self, host: int, spans: list[Span], owner: str) -> list[bytes]:
        blob = self._ask(host, ReadSpans(spans, owner))
        (parcel,) = transfers.download(self._session.remote, self._session.info, [blob])
        assert parcel
        return unwrap(parcel)

    @contextlib.contextmanager
    def _blob_owner(self) -> Iterator[str]:
        fetch_id = new_id()
        try:
            yield blob_owner(self._session.remote.session_id, fetch_id)
        except BaseException:
            self._session.abandon(fetch_id)
            raise
