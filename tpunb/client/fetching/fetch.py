"""The steps of a fetch, and its summary."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.fetching.destination import Destination, refuse_to_replace
from tpunb.client.fetching.sources import Copy, Sources, copies_in
from tpunb.client.session.session import Session
from tpunb.files.listing import Listing, Named
from tpunb.files.places import refuse_url
from tpunb.files.reading import Outcome
from tpunb.files.synced import DirectoryId
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Hosts
from tpunb.model.units import count_of, format_bytes, list_some

_NOTES = {
    Outcome.UNFINISHED: "The hosts were still writing {}, so you have only what was written so far.",
    Outcome.UNSTEADY: "The hosts kept rewriting {}, so no whole version could be read. Fetch again after %tpu_pause.",
    Outcome.GONE: "The hosts deleted {} during the fetch. Fetch again for what they have now.",
}


def fetch(
    session: Session, path: str, dest: str | os.PathLike[str] | None, hosts: Hosts, overwrite: bool
) -> list[Path]:
    if not path or "://" in path:
        raise TpunbError(f"{path!r} is not a path on the hosts' disks. For a bucket, use its own tool, such as gcloud.")
    refuse_url(dest or "", "%tpu_fetch")
    progress = Progress(f"Fetching {path}")
    try:
        paths, lines = _Fetch(Sources(session, hosts, progress), path, dest, overwrite).run()
    except OSError as error:
        place = error.filename or dest or path
        raise TpunbError(f"Can't write {place}: {error.strerror}. Choose another destination.") from None
    finally:
        progress.clear()
    frontend.write("stdout", "".join(f"{line}\n" for line in lines))
    return sorted(paths)


def _kind_of(path: str, listings: dict[int, Listing]) -> Named:
    kinds = sorted({listing.named for listing in listings.values()}, key=lambda kind: kind.value)
    if not kinds:
        raise TpunbError(f"No host has {path}. To see what they have, run %tpu !ls.")
    if len(kinds) > 1:
        raise TpunbError(
            f"{path} is {kinds[0].value} on some hosts and {kinds[1].value} on others. Choose among them with --hosts."
        )
    return kinds[0]


def _names(paths: Iterable[Path]) -> str:
    return list_some(sorted({os.path.relpath(path) for path in paths}))


class _Fetch:
    def __init__(self, sources: Sources, path: str, dest: str | os.PathLike[str] | None, overwrite: bool) -> None:
        self._sources, self._path, self._overwrite = sources, path, overwrite
        self._listings = sources.list_files(path)
        self._named = _kind_of(path, self._listings)
        self._to = Destination(path, dest, self._named)
        self._copies = copies_in(self._listings)
        self._outcomes: dict[Path, Outcome] = {}
        self._arrived: dict[Path, Path] = {}  # where each file waits for its name
        self._removed: list[Path] = []

    def run(self) -> tuple[list[Path], list[str]]:
        """Returns the local files, and the lines of the summary."""
        own = self._hosts_own()
        is_one_disk = len({listing.root_id for listing in self._listings.values()}) == 1
        if own and is_one_disk and own == {*map(self._to.place, self._copies)}:
            return list(own), [f"{self._path} is already here, as the hosts share this machine's disk."]
        plan = self._to.plan(self._sources.versions(self._copies))
        present = self._sources.present(plan) | (own & plan.keys())
        wanted = {local: copy for local, copy in plan.items() if local not in present}
        successors = self._successors(plan)
        if not self._overwrite:  # as far as sizes tell, before a long copy
            refuse_to_replace(
                local
                for local, copy in wanted.items()
                if os.path.lexists(local) and not self._to.may_have_grown(local, copy.size - 1)
            )
        if wanted or any(map(self._to.is_from_same_path, successors)):
            with self._to.staging(sum(copy.size for copy in wanted.values())) as staging:
                self._download(wanted, staging)
                self._replace(successors, present)
        if wanted and not self._arrived and not present:
            raise TpunbError(" ".join(["Nothing was fetched.", *self._notes_on_outcomes()]))
        return [*present, *self._arrived], [self._headline(present), *self._notes(plan, successors, own)]

    def _hosts_own(self) -> set[Path]:
        """The files that a host has in the destination itself. A copy would take the place of a run's open log."""
        here = DirectoryId.of(self._to.folder) if self._to.folder.is_dir() else None
        return {self._to.folder / name for one in self._listings.values() if one.root_id == here for name in one.sizes}

    def _successors(self, plan: dict[Path, Copy]) -> dict[Path, list[Path]]:
        """Local files that stand for a fetched file under another name, as `log.txt` does beside `log.host-0.txt`."""
        places = defaultdict(list)
        for local, copy in plan.items():
            places[copy.name].append(local)
        return {
            old: new
            for name, new in places.items()
            for host in (None, *(copy.host for copy in self._copies[name]))
            if (old := self._to.place(name, host)) not in plan and os.path.isfile(old)
        }

    def _download(self, wanted: dict[Path, Copy], staging: Path) -> None:
        staged = {copy: staging / str(number) for number, copy in enumerate(wanted.values())}
        outcomes = self._sources.download(staged)
        if Outcome.GONE in outcomes.values():  # half of a deleted checkpoint would look like a whole one
            now = self._sources.list_files(self._path)
            gone = [copy for copy in staged if copy.host not in now or copy.name not in now[copy.host].sizes]
            outcomes |= dict.fromkeys(gone, Outcome.GONE)
        for local, copy in wanted.items():
            self._outcomes[local] = outcomes[copy]
            if outcomes[copy] in (Outcome.WHOLE, Outcome.UNFINISHED):
                self._arrived[local] = staged[copy]

    def _replace(self, successors: dict[Path, list[Path]], present: set[Path]) -> None:
        """No file gets its name until all have arrived, and none goes until all of its successors are here."""
        contents = {local: local for local in present} | self._arrived
        outdated = {
            old: new
            for old, new in successors.items()
            if self._to.is_from_same_path(old) and all(local in contents for local in new)
        }
        if not self._overwrite:
            leaving = {local: [local] for local in self._arrived if os.path.lexists(local)} | outdated
            refuse_to_replace(
                old for old, new in leaving.items() if not any(self._to.has_grown(old, contents[one]) for one in new)
            )
        self._to.take(self._arrived, outdated)
        self._removed = list(outdated)

    def _headline(self, present: set[Path]) -> str:
        files = [*present, *self._arrived]
        place = os.path.relpath(files[0] if self._named is Named.FILE and len(files) == 1 else self._to.folder)
        if not files:
            return f"The hosts have no file to fetch in {self._path}."
        if not self._arrived:
            return f"{_names(files)} {'is' if len(files) == 1 else 'are'} already up to date."
        size = format_bytes(sum(local.stat().st_size for local in self._arrived))
        others = f" {count_of(len(present), 'other')} needed no update." if present else ""
        place = "the current directory" if place == "." else f"{place}/" if place.endswith(".") else place
        return f"Fetched {count_of(len(self._arrived), 'file')} ({size}) to {place}.{others}"

    def _notes_on_outcomes(self) -> list[str]:
        return [
            note.format(names)
            for outcome, note in _NOTES.items()
            if (names := _names(local for local, one in self._outcomes.items() if one is outcome))
        ]

    def _notes(self, plan: dict[Path, Copy], successors: dict[Path, list[Path]], own: set[Path]) -> list[str]:
        renamed = {local for local, copy in plan.items() if local != self._to.place(copy.name)}
        longest = [
            local
            for local, copy in plan.items()
            if local not in renamed and any(other.size < copy.size for other in self._copies[copy.name])
        ]
        earlier = self._to.fetched_before() if self._sources.are_all_hosts else []
        listings = self._listings.values()
        notes = {
            "Where hosts differ, each version has the number of a host that holds it: {}.": renamed,
            "Some hosts have only the start of {}, so you have the longest copy.": {*longest} - own,
            "Removed the outdated {}, from an earlier fetch.": self._removed,
            "This fetch did not update or remove {}.": successors.keys() - self._removed,
            "Kept {} from an earlier fetch, though no longer on the hosts.": {*earlier} - {*plan, *successors},
            "Only plain files are fetched, so this leaves out {}.": [
                self._to.place(name) for listing in listings for name in listing.skipped
            ],
            "Checkpoints that are not finished are left out: {}.": [
                self._to.place(name) for listing in listings for name in listing.unfinished
            ],
        }
        return [*self._notes_on_outcomes(), *(note.format(_names(paths)) for note, paths in notes.items() if paths)]
