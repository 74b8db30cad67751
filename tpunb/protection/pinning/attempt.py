"""One rank's attempt at a run that may be tried again."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError
from tpunb.model.stacks import Site
from tpunb.protection.pinning import pins, places, wording
from tpunb.protection.pinning.assignments import Assignment, AssignmentWatcher, Moment, Phase, Schedule
from tpunb.protection.pinning.keeping import Keeper
from tpunb.protection.pinning.pins import Giving, Pins
from tpunb.protection.pinning.places import Place
from tpunb.protection.pinning.reading import Reads
from tpunb.protection.pinning.replayed import ReplayedVariables
from tpunb.protocol.runs import Pinned, series_of_pins
from tpunb.runtime.context import Runtime

Records = Sequence[tuple[int, bytes]]  # what a rank has published: number 0 has its pins, and the others assignments


class Attempt:
    """It is the runtime's `RunFollower` while the run's code runs."""

    def __init__(
        self, runtime: Runtime, run_id: str, publish: Callable[[Pinned], None], make_peers: Callable[[], Peers]
    ) -> None:
        self._runtime, self._run_id, self._publish, self._make_peers = runtime, run_id, publish, make_peers
        self._keeper = Keeper(runtime, series_of_pins(run_id))
        self._restored: set[Hashable] | None = None
        self._giving: Giving | None = None
        self._schedule: Schedule | None = None
        self._watcher: AssignmentWatcher

    def begin_first(self, reads: Reads, replayed: ReplayedVariables) -> None:
        with places.sparing_randomness(self._runtime.backend):
            pinned = pins.pin(self._keeper, self._runtime, reads, replayed)
        self._publish(Pinned(self._run_id, self._runtime.rank, pickle.dumps(pinned), None, frozenset(reads.names)))
        self._watcher = AssignmentWatcher(self._keeper, self._runtime, reads, self._send)
        own = tuple((tuple(place), problem) for place, problem in pins.foresee(pinned))
        problems = {Place(*place): problem for answer in self._make_peers().tally(own) for place, problem in answer}
        for text in wording.foreseen(problems):
            self._warn(text)

    def check_retry(self, records: Records) -> None:
        """Raises as `begin_retry` would, and changes no variable."""
        self._open(records).choose(self._make_peers())

    def begin_retry(self, records: Records, find_reads: Callable[[], Reads]) -> None:
        """Raises if the run would not give the numbers of an undisturbed one."""
        peers = self._make_peers()
        if False in peers.tally(0 in dict(records)) and True in peers.tally(bool(find_reads().names)):
            raise TpunbError(wording.NEVER_PINNED)
        self._open(records).give(peers)

    def _open(self, records: Records) -> Giving:
        by_number = {number: pickle.loads(data) for number, data in records}
        pinned: Pins = by_number.pop(0, Pins(Reads(), {}))
        self._giving = Giving(self._keeper, self._runtime, pinned)
        self._watcher = AssignmentWatcher(self._keeper, self._runtime, pinned.reads, self._send)
        made = ((number, one) for number, assignments in by_number.items() for one in assignments)
        self._schedule = Schedule(self._keeper, self._runtime, self._watcher, made)
        self._schedule.agree(self._make_peers())
        return self._giving

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Surrounds the run's code."""
        runtime, giving = self._runtime, self._giving
        if runtime.backend.trace_cache:  # an earlier trace may hold old values, and is not in every attempt
            runtime.backend.trace_cache.clear_caches()
        runtime.follower = self
        runtime.watchers.append(self._watcher)
        try:
            yield
            if giving and giving.blanks and self._restored is None:
                self._warn(wording.unchecked(giving.blanks))
            if self._schedule and self._schedule.waiting:
                self._warn(wording.never_given(self._schedule.waiting))
        except NameError as error:
            if giving and error.name in giving.missing:
                raise TpunbError(wording.refusal({Place(error.name): giving.missing[error.name]})) from None
            raise
        finally:
            runtime.follower = None
            runtime.watchers.remove(self._watcher)
            if giving:
                giving.drop_blanks()

    def reach_boundary(self, site: Site, step: int, is_end: bool) -> None:
        loop, before = tuple(line for _, line in site), self._watcher.moment
        loops = before.loops_so_far if before else frozenset()
        now = self._watcher.moment = Moment(
            loop, step, Phase.END_OF_LOOP if is_end else Phase.START_OF_STEP, loops if loop in loops else loops | {loop}
        )
        if self._giving and self._giving.blanks:
            if self._restored is None and step == 0:
                raise self._giving.refusal()
            self._giving.drop_blanks()
        if loop not in loops:
            self._watcher.begin_loop()
        if self._schedule:
            self._schedule.give_due(now, self._restored, self._make_peers)

    def leave_boundary(self, is_end: bool) -> None:
        if moment := self._watcher.moment:
            step, phase = (moment.step, Phase.BETWEEN_LOOPS) if is_end else (moment.step + 1, Phase.IN_STEP_BEFORE)
            self._watcher.moment = moment._replace(step=step, phase=phase)

    def note_restore(self, state: Any, is_found: bool) -> None:
        if self._giving and is_found:
            arrays = self._giving.arrays_in(state)
            self._restored = {*(self._restored or ()), *arrays}
            self._giving.count_as_filled(arrays)
        elif self._giving and self._giving.blanks and (blanks := self._giving.blanks_in(state)):
            raise self._giving.refusal(blanks)

    def _send(self, request_id: str, made: list[Assignment]) -> None:
        self._publish(Pinned(self._run_id, self._runtime.rank, pickle.dumps(made), request_id))
        problems = {one.place: one.pin.problem for one in made if one.pin and one.pin.problem}
        if problems := problems | {one.place: wording.OUTSIDE_STEPS for one in made if one.moment is None}:
            print(wording.assignment_in_the_way(problems), file=sys.stderr)

    def _warn(self, text: str) -> None:
        if self._runtime.recorder and self._runtime.rank == 0:
            self._runtime.recorder.write({"type": "warning", "text": text})
