"""The numbers under which a run records the steps of a loop over epochs, in its first attempt and in retries."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass
class Rounds:
    """How far the `steps()` loops that were made at one place have got, as in a loop over epochs."""

    count: int = 0
    next_step: int = 0  # as it is recorded
    offset: int = 0  # what the latest round adds to its own numbers where they are recorded
    start: int = 0  # of the latest round, in its own numbers
    stop: int | None = None
    is_open: bool = False  # whether that round has more steps to come, as far as anyone knows

    @property
    def is_complete(self) -> bool:
        return self.next_step - self.offset == self.stop

    def begin(self, start: int, stop: int | None) -> int:
        """Returns the number under which a round's first step is recorded.

        A loop that repeats its numbers counts on. One that counts on by itself keeps them, and so does one that was
        broken off and goes back, as to a checkpoint.
        """
        goes_on = start + self.offset == self.next_step and start > self.start and stop == self.stop
        is_repeat = self.is_complete and start <= self.start and (start == self.start or stop == self.stop)
        if goes_on:
            first = self.next_step
        elif not self.count or start >= self.next_step:
            self.count, first = self.count + 1, start
        elif is_repeat or (start == 0 and (self.start == 0 or self.offset > 0)):
            self.count, first = self.count + 1, self.next_step
        else:
            first = start
        self.next_step, self.offset, self.start, self.stop, self.is_open = first, first - start, start, stop, True
        return first


class Numbering:
    """One rank's `Rounds` in one attempt. A retry's loops take up the count where the earlier attempts had it.

    For that it leaves landmarks with the controller, through `leave`, and a retry is given them as `earlier`. A place
    stands for the lines that made a loop, and an epoch for the variables of the loops around it.
    """

    def __init__(self, rank: int, earlier: Mapping[Hashable, Any], leave: Callable[[Hashable, Any], None]) -> None:
        self._rank, self._earlier, self._leave = rank, earlier, leave
        self._rounds: dict[Hashable, Rounds] = {}
        self._epochs: dict[Hashable, set[tuple]] = {}  # those so far, of each place that has loops around it
        self._restored: dict[Hashable, Rounds] = {}  # as they were when the restored checkpoint was saved

    def begin(self, place: Hashable, epoch: tuple | None, start: int, stop: int | None) -> Rounds:
        """Begins a round. `epoch` is None if there is no loop around it, and empty if those have no variables."""
        key = self._rank, place, epoch  # each rank may loop over shards of its own
        if place in self._rounds or epoch is None:
            self._rounds.setdefault(place, Rounds()).begin(start, stop)
        else:
            self._rounds[place] = self._first_round(place, key, start, stop)
        rounds = self._rounds[place]
        if epoch is not None:
            seen = self._epochs.setdefault(place, set())
            self._leave(key, None if epoch in seen else replace(rounds))  # a repeated one tells nothing
            seen.add(epoch)
            if stop is not None and self._rank == 0:  # a checkpoint in its last step may come before its end
                self._leave(("ended", place), replace(rounds, next_step=stop + rounds.offset, is_open=False))
        return rounds

    def _first_round(self, place: Hashable, key: Hashable, start: int, stop: int | None) -> Rounds:
        saved, same = self._restored.get(place), self._earlier.get(key)
        # A round that had ended before the checkpoint is not run again, whatever the loop's variables say.
        if same and (not saved or same.count >= saved.count + (saved.is_complete or not saved.is_open)):
            return Rounds(same.count, start + same.offset, same.offset, start, stop, is_open=True)
        latest = None if key in self._earlier else self._earlier.get(("ended", place))  # before an epoch that is new
        rounds = replace(saved or latest or Rounds())
        rounds.begin(start, stop)
        return rounds

    def end(self, place: Hashable) -> None:
        self._rounds[place].is_open = False
        if place in self._epochs and self._rank == 0:
            self._leave(("ended", place), replace(self._rounds[place]))

    def note_saved(self, checkpoint: Hashable) -> None:
        if self._epochs and self._rank == 0:
            self._leave(("saved", checkpoint), {place: replace(self._rounds[place]) for place in self._epochs})

    def note_restored(self, checkpoint: Hashable) -> None:
        self._restored = self._earlier.get(("saved", checkpoint), {})
