"""The copies in memory of one directory of checkpoints."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Collection
from typing import Any

from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError
from tpunb.protection.assembly import Assembler
from tpunb.protection.series import Entry
from tpunb.protection.snapshots import take_apart
from tpunb.protection.workshop import workshop_of
from tpunb.runtime.context import Runtime
from tpunb.transport.vault import Version

_NAME = "state"


def _keep(versions: list[Version], count: int) -> list[Version]:
    """The newest few, and the newest without NaNs. A run that has gone back leaves its later steps behind."""
    line: list[Version] = []
    for version in versions:
        if not line or (version.step or 0) < (line[-1].step or 0):
            line.append(version)
    clean = [version for version in line if not version.has_nan][:1]
    return [version for position, version in enumerate(line) if position < count or version in clean]


class StateCopies:
    """All ranks make each call."""

    def __init__(self, runtime: Runtime, directory: str) -> None:
        self._workshop = workshop_of(runtime)
        self._series = self._workshop.series(directory)
        self.wait, self.drop = self._series.wait, self._series.drop
        self.has_disk = False  # a checkpoint is known to be whole in the directory
        self.restored: float = math.inf  # the step that was restored since the last copy, from which a run may go on

    def versions(self, peers: Peers, count: int = 2) -> list[Version]:
        """The whole copies, with the newest first."""
        return self._series.settle(peers, lambda versions: _keep(versions, count)).versions.get(_NAME, [])

    def drop_if_outlived(self, peers: Peers, is_new_directory: bool, steps_on_disk: Collection[int]) -> None:
        """Someone who has removed or emptied the directory wants to start afresh."""
        for version in self.versions(peers)[:1]:
            had_checkpoints = self.has_disk or json.loads(version.label)["has_disk"]
            if True in peers.tally(is_new_directory or (had_checkpoints and not steps_on_disk)):
                self.drop()
        self.has_disk = bool(steps_on_disk)

    def save(self, step: int, parts: Any, peers: Peers, before_end: Callable[[], None] | None) -> str:
        """Returns why it makes no copy, or why the one before has failed. The state may be donated at once."""
        settled = self._series.settle(peers, lambda versions: _keep(versions, 2))
        latest = max((version.step or 0 for version in settled.versions.get(_NAME, [])), default=step)
        if step < min(latest, self.restored):
            raise TpunbError(
                f"Can't save step {step}: the hosts' memory already has step {latest} of {self._series.name}. Go on "
                "from it, with `state, start = checkpoints.restore(state)`, or choose another directory."
            )
        try:
            snapshots = {_NAME: take_apart(parts, _NAME, self._workshop.around)}
        except TpunbError as error:
            raise TpunbError(f"Can't copy step {step} to memory, as {error}.") from None
        if self._workshop.make_room(self._series, snapshots, peers):
            self.versions(peers, count=1)
            if shortage := self._workshop.make_room(self._series, snapshots, peers):
                return shortage
        label = json.dumps({"step": step, "has_disk": self.has_disk})
        entry = Entry(snapshots[_NAME], self._workshop.running_code()[-1], step, label)
        self._series.begin({_NAME: entry}, overlaps=True, before_end=before_end)
        self.restored = math.inf
        return settled.failures.get(_NAME, "")

    def read(self, version: Version) -> Any:
        with self._series.reading(version, Assembler(self._workshop.around), None) as make:
            return make()


@functools.cache
def copies_of(runtime: Runtime, directory: str) -> StateCopies:
    return StateCopies(runtime, directory)
