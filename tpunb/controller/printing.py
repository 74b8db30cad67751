"""Passes the elements of printed arrays between ranks. It asks each holder once, however many ranks print."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tpunb.protocol.hosts import Deliver
from tpunb.protocol.printing import PART_GIVEN, PART_WANTED, PARTS_GATHERED, PRINTING, Part, Parts, Printing
from tpunb.protocol.topics import Publication, Subscribers

_BYTES_KEPT = 16 * 2**20
_BYTES_PER_PART = 1024  # beside its elements


@dataclass
class _Array:
    pieces: dict[int, bytes] = field(default_factory=dict)  # by rank
    asked: set[int] = field(default_factory=set)  # the ranks that have yet to answer
    waiting: list[tuple[Printing, set[int]]] = field(default_factory=list)  # each with the ranks that it waits for


class PrintedArrays:
    def __init__(self, topics: Subscribers, tell: Callable[[object, Iterable[int]], None]) -> None:
        self._tell = tell
        self._arrays: OrderedDict[tuple[int, ...], _Array] = OrderedDict()  # the latest is last
        self._bytes = 0
        topics.subscribe(PRINTING, self._gather)
        topics.subscribe(PART_GIVEN, self._take)

    def note_restart(self) -> None:
        self._arrays.clear()
        self._bytes = 0

    def _gather(self, printing: Printing) -> None:
        array = self._arrays.setdefault(printing.wanted.name, _Array())
        self._arrays.move_to_end(printing.wanted.name)
        missing = set(printing.holders - array.pieces.keys())
        self._tell(Deliver(Publication(PART_WANTED.name, printing.wanted)), missing - array.asked)
        array.asked |= missing
        array.waiting.append((printing, missing))
        self._take(printing.own)

    def _take(self, part: Part) -> None:
        if (array := self._arrays.get(part.name)) is None:
            return
        array.asked.discard(part.rank)
        if part.pieces is not None and part.rank not in array.pieces:
            array.pieces[part.rank] = part.pieces
            self._bytes += len(part.pieces) + _BYTES_PER_PART
        for printing, missing in array.waiting:
            missing.discard(part.rank)
            if not missing:
                parts = Parts(printing.ticket, [array.pieces[rank] for rank in printing.holders & array.pieces.keys()])
                self._tell(Deliver(Publication(PARTS_GATHERED.name, parts)), [printing.own.rank])
        array.waiting = [(printing, missing) for printing, missing in array.waiting if missing]
        while self._bytes > _BYTES_KEPT and len(self._arrays) > 1:
            _, oldest = self._arrays.popitem(last=False)
            self._bytes -= sum(len(pieces) + _BYTES_PER_PART for pieces in oldest.pieces.values())
