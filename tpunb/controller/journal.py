"""Journals: numbered events and a final outcome, which a notebook reads by cursor, so that it can go and come back."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

from tpunb.model.errors import TpunbError
from tpunb.output.records import Dropped, Notice, size_of
from tpunb.protocol.notebook import Page
from tpunb.protocol.requests import Outcome

# Beyond either of these, a journal that nobody reads drops its oldest events.
UNREAD_EVENTS = 40_000
UNREAD_BYTES = 256 * 2**20
_UNREAD_JOURNALS = 1024
_KEPT_JOURNALS = 16  # a notebook whose network dropped asks again for an outcome that it missed


class Journal:
    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self.is_read = False  # its outcome has been sent
        self._events: deque[tuple[int | None, Any]] = deque()
        self._bytes = 0
        self._first = 0  # the number of the oldest event that is kept
        self._notice = ""
        self._readers: list[asyncio.Future[None]] = []

    @property
    def end(self) -> int:
        """The cursor of the next event."""
        return self._first + len(self._events)

    def add(self, rank: int | None, records: Sequence[object], wake: bool = True) -> None:
        """Adds events. Without `wake`, a waiting reader gets them only with the next ones, or when its time is up."""
        self._events.extend((rank, record) for record in records)
        self._bytes += sum(map(size_of, records))
        while len(self._events) > UNREAD_EVENTS or (self._bytes > UNREAD_BYTES and len(self._events) > 1):
            self._drop_oldest()
        if wake and records:
            self._wake()

    def notice(self, text: str) -> None:
        """Says what the work is waiting for. An empty text takes that back."""
        if text != self._notice:
            self._notice = text
            self.add(None, [Notice(text)])

    def finish(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._wake()

    def drop_events(self) -> None:
        while self._events:
            self._drop_oldest()

    def _wake(self) -> None:
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)

    def _drop_oldest(self) -> None:
        _, record = self._events.popleft()
        self._bytes -= size_of(record)
        self._first += 1

    async def read(self, cursor: int, wait: float) -> Page:
        """The events from `cursor` on, after waiting for news.

        Earlier ones are dropped, and these can be read again.
        """
        while self._events and self._first < cursor:
            self._drop_oldest()
        if not self._events and self.outcome is None:
            loop = asyncio.get_running_loop()
            reader, timer = loop.create_future(), loop.call_later(wait, self._wake)
            self._readers.append(reader)
            await reader
            timer.cancel()
            self._readers.remove(reader)
        self.is_read = self.outcome is not None
        missed = [(None, Dropped(self._first - cursor))] if cursor < self._first else []
        return Page(self.end, [*missed, *self._events], self.outcome)


class Journals:
    """The journals of recent requests, by their ids."""

    def __init__(self) -> None:
        self._journals: OrderedDict[str, Journal] = OrderedDict()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._journals

    def __getitem__(self, request_id: str) -> Journal:
        if request_id not in self._journals:
            raise TpunbError("The outcome of that request is no longer kept, as many others have followed it.")
        return self._journals[request_id]

    def keep(self, request_id: str, journal: Journal) -> None:
        self._journals[request_id] = journal
        read = [key for key, old in self._journals.items() if old.is_read]
        if len(read) > _KEPT_JOURNALS or len(self._journals) > _UNREAD_JOURNALS:
            del self._journals[read[0] if read else next(iter(self._journals))]
