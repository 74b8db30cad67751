"""What the controller keeps for the retries of a run: the replay's plan, and each rank's records of values."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator

from tpunb.controller.fleet.fleet import Fleet
from tpunb.controller.own_requests import own_request
from tpunb.controller.replays import Replays
from tpunb.controller.scheduling.task import Task
from tpunb.ops.cells import ReplayCell
from tpunb.ops.pins import HandOverPins
from tpunb.protocol.requests import Outcome, Request
from tpunb.protocol.runs import Pinned, series_of_pins
from tpunb.protocol.setup_cells import SetupCell
from tpunb.transport.vault import ReleaseSeries


class RunPins:
    """It serves one run at a time."""

    def __init__(self, fleet: Fleet, replays: Replays) -> None:
        self._fleet, self._replays, self._numbers = fleet, replays, itertools.count(1)
        self._reset(None)

    def _reset(self, run_id: str | None) -> None:
        self._run_id = run_id
        self.names = frozenset[str]()  # of the variables that the run reads
        self._records: defaultdict[int, list[tuple[int, bytes]]] = defaultdict(list)  # by rank
        self._unfinished: defaultdict[str, dict[int, bytes]] = defaultdict(dict)  # by request, and then by rank
        self._distinct: dict[bytes, bytes] = {}  # most ranks have the same

    @contextlib.contextmanager
    def held_for(self, run_id: str) -> Iterator[None]:
        self._reset(run_id)
        try:
            with self._replays.pinned():
                yield
        finally:
            self._reset(None)
            self._fleet.tell_agents(ReleaseSeries(series_of_pins(run_id)))

    def note(self, pinned: Pinned) -> None:
        if pinned.run_id != self._run_id:
            return
        data = self._distinct.setdefault(pinned.data, pinned.data)
        if pinned.request_id is None:
            self._records[pinned.rank].append((0, data))
            self.names |= pinned.names
        else:
            self._unfinished[pinned.request_id][pinned.rank] = data

    def note_finished(self, task: Task, _: Outcome) -> None:
        """A request that a lost host has broken off has failed for the user too, and assigns nothing."""
        number = next(self._numbers)
        for rank, data in self._unfinished.pop(task.request.id, {}).items():
            self._records[rank].append((number, data))

    def steps(self, protected: Collection[str]) -> list[Request | str]:
        """What fresh workers need, with a note for each step that can't be done."""
        steps = [
            own_request(ReplayCell(one.code, one.number), one.ranks, one.strictness)
            if isinstance(one, SetupCell)
            else one
            for one in self._replays.pinned_plan(self.names, protected)
        ]
        alike: defaultdict[tuple, list[int]] = defaultdict(list)
        for rank, records in sorted(self._records.items()):
            alike[tuple(records)].append(rank)
        return steps + [own_request(HandOverPins(records), tuple(ranks)) for records, ranks in alike.items()]
