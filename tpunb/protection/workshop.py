"""What all series of one worker have in common."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping

from tpunb.backends.training import Peers
from tpunb.protection.series import Series
from tpunb.protection.snapshots import Snapshot
from tpunb.protection.surroundings import Surroundings
from tpunb.runtime.context import Runtime
from tpunb.transport.vault import Listing


class Workshop:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._series = runtime, dict[str, Series]()
        self.around = Surroundings(runtime.backend.copying, runtime.namespace, runtime.device_places)

    def series(self, name: str) -> Series:
        if name not in self._series:
            self._series[name] = Series(name, self._runtime.blobs, self.around, self._runtime.ranks_on_machine)
        return self._series[name]

    def _listings(self) -> dict[str, Listing]:
        """Those of the series that earlier workers have made are among them."""
        with contextlib.closing(self._runtime.blobs.open_vault("")) as vault:
            return vault.listings()

    def drop_all_but(self, *spared: str) -> None:
        for name in self._listings().keys() - set(spared):
            self.series(name).drop()

    def make_room(self, series: Series, snapshots: Mapping[str, Snapshot], peers: Peers) -> str:
        """Returns the shortage that remains on any rank. All ranks call this, after `series.settle`.

        It drops the copies of checkpoints that no running code has saved, the oldest directory first, and tells the
        user. It drops none unless that makes room.
        """
        if not (shortage := next(filter(None, peers.tally(series.shortage(snapshots))), "")):
            return ""
        listings = self._listings()
        names = min(answers := peers.tally(self._finished(listings, but=series.name)), key=answers.__getitem__)
        freed = [0, *itertools.accumulate(listings[name].nbytes if name in listings else 0 for name in names)]
        enough = (count for count, nbytes in enumerate(freed) if not series.shortage(snapshots, nbytes))
        if (count := max(peers.tally(next(enough, len(freed))))) > len(names):
            return shortage
        for name in names[:count]:
            self.series(name).drop()
            self._runtime.note(
                f"To make room for a new copy, the copies in memory of {name} were dropped. Its checkpoints stay."
            )
        series.note_freed(freed[count])
        return ""

    def _finished(self, listings: Mapping[str, Listing], but: str) -> tuple[str, ...]:
        """The directories of checkpoints whose latest copy no running code has made, with the oldest first."""
        running, latest = self.running_code(), {name: one.versions[0] for name, one in listings.items() if one.versions}
        found = (name for name, version in latest.items() if _is_directory(name) and version.maker not in running)
        return tuple(sorted(set(found) - {but}, key=lambda name: latest[name].taken))

    def running_code(self) -> list[str]:
        """Stands for the run that is going, in all its attempts, and then for the present request."""
        state, recorder = self._runtime.guard.state, self._runtime.recorder
        return [name.partition("/")[0] for name in (recorder and recorder.request_id, state and state.id) if name]


def _is_directory(series: str) -> bool:
    """The copies of checkpoints are named after their directory, which is an absolute path or a URL."""
    return series.startswith("/") or "://" in series


@functools.cache
def workshop_of(runtime: Runtime) -> Workshop:
    return Workshop(runtime)
