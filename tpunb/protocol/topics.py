"""Topics carry records between the notebook, the controller and the workers, outside any request.

A feature declares a topic next to the class of its records: `NEWS = Topic[News]("news")`. Then:

- Upwards, a worker calls `host.topics.publish(NEWS, record)`, and the notebook hears it through
  `session.topics.subscribe(NEWS, callback)`. The controller can listen to a topic itself, and publish on one.
- Downwards, the notebook calls `session.topics.send(NEWS, record, ranks)`, and those workers hear it through
  `host.topics.subscribe(NEWS, callback)`, even while they run a cell.

The controller unpickles records, so a user's value must be inside a `Parcel`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tpunb.process.background import log_errors

Record = TypeVar("Record")


@dataclass(frozen=True)
class Topic(Generic[Record]):
    name: str


@dataclass(frozen=True)
class Publication:
    """A record on its way."""

    topic: str
    record: Any


class Subscribers:
    """The callbacks that one process has for each topic. Any thread may use it."""

    def __init__(self) -> None:
        self._callbacks: dict[str, tuple[Callable[[Any], None], ...]] = {}
        self._lock = threading.Lock()

    def subscribe(self, topic: Topic[Record], callback: Callable[[Record], None]) -> Callable[[], None]:
        """Has `callback` get the topic's records, in order. It must return quickly. Call the result to unsubscribe."""

        def unsubscribe() -> None:
            with self._lock:
                self._callbacks[topic.name] = tuple(c for c in self._callbacks[topic.name] if c is not callback)

        with self._lock:
            self._callbacks[topic.name] = (*self._callbacks.get(topic.name, ()), callback)
        return unsubscribe

    def deliver(self, publication: Publication) -> bool:
        """Returns whether anyone had subscribed."""
        callbacks = self._callbacks.get(publication.topic, ())
        for callback in callbacks:
            with log_errors(f"handling a record of the topic {publication.topic!r}"):
                callback(publication.record)
        return bool(callbacks)


class WorkerTopics(Subscribers):
    """A worker's end of all topics."""

    def __init__(self, send: Callable[[Publication], None]) -> None:
        super().__init__()
        self._send = send

    def publish(self, topic: Topic[Record], record: Record) -> None:
        """Sends a record towards the notebook. Any thread may call this."""
        self._send(Publication(topic.name, record))
