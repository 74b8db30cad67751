"""A request's numbered events and its outcome, which a notebook reads by cursor."""

from __future__ import annotations

import asyncio
from typing import Any

from tpunb.output.records import Notice
from tpunb.protocol.requests import Outcome

UNREAD_EVENTS = 20_000


class Journal:
    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self.is_read = False  # its outcome has been sent
        self._events: list[tuple[int | None, Any]] = []
        self._first = 0
        self._notice = ""
        self._readers: list[asyncio.Future[None]] = []

    def add(self, rank: int | None, records: list[Any], wake: bool = True) -> None:
        if records:
            self._events += [(rank, record) for record in records]
            if len(self._events) > 2 * UNREAD_EVENTS:
                self._drop_before(self._first + UNREAD_EVENTS)
            if wake:
                self.wake()

    def notice(self, text: str) -> None:
        if text != self._notice:
            self._notice = text
            self.add(None, [Notice(text)])

    def finish(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self.wake()

    def wake(self) -> None:
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)

    def _drop_before(self, cursor: int) -> None:
        if cursor > self._first:
            del self._events[: cursor - self._first]
            self._first = cursor

    async def read(self, cursor: int, wait: float) -> tuple[int, list[tuple[int | None, Any]], Outcome | None]:
        """What follows `cursor`, waiting for news. Reading again from the same cursor gives it again."""
        self._drop_before(cursor)
        if not self._events and self.outcome is None:
            loop = asyncio.get_running_loop()
            self._readers.append(reader := loop.create_future())
            timer = loop.call_later(wait, self.wake)
            await reader
            timer.cancel()
            self._readers.remove(reader)
        self.is_read = self.outcome is not None
        return self._first + len(self._events), list(self._events), self.outcome
