"""The notebook's end of all topics. `protocol/topics.py` explains them."""

from __future__ import annotations

import threading
from collections.abc import Callable

from tpunb.client.session.remote import Remote
from tpunb.model.errors import LeaseLostError, TpunbError
from tpunb.process.background import start_thread
from tpunb.protocol.notebook import ReadTopics, SendToWorkers
from tpunb.protocol.topics import Publication, Record, Subscribers, Topic

_WAIT_SECONDS = 10.0
_FIRST_PAUSE_SECONDS = 2.0


class NotebookTopics(Subscribers):
    """One thread reads every topic and calls the subscribers.

    Its call is open nearly all the time. So it also keeps the lease, and takes it up again after a dropped network.
    """

    def __init__(self, remote: Remote) -> None:
        super().__init__()
        self._remote = remote
        self._is_closed, self._wake = False, threading.Event()
        start_thread("topics", self._read)

    def send(self, topic: Topic[Record], record: Record, ranks: tuple[int, ...] | None = None) -> None:
        """Sends a record to the workers of these ranks, or of all. After a dropped network it may arrive twice."""
        self._remote.call(SendToWorkers(Publication(topic.name, record), ranks))

    def subscribe(self, topic: Topic[Record], callback: Callable[[Record], None]) -> Callable[[], None]:
        self._wake.set()  # in case the thread is waiting out a network that has come back
        return super().subscribe(topic, callback)

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _read(self) -> None:
        cursor, pause = 0, _FIRST_PAUSE_SECONDS
        while not self._is_closed:
            self._wake.clear()
            try:
                page = self._remote.call(ReadTopics(cursor, _WAIT_SECONDS), quiet=True)
            except LeaseLostError:
                return
            except TpunbError:  # the user's next call reports that, if it lasts
                self._wake.wait(pause)
                pause *= 2  # without limit, as the cluster may have ended for good
                continue
            cursor, pause = page.cursor, _FIRST_PAUSE_SECONDS
            for _, event in page.events:
                if isinstance(event, Publication):
                    self.deliver(event)
