"""The controller's part in topics. `protocol/topics.py` explains them."""

from __future__ import annotations

from tpunb.controller.journal import Journal
from tpunb.protocol.notebook import Page
from tpunb.protocol.topics import Publication, Record, Subscribers, Topic


class TopicHub(Subscribers):
    """A record goes to the controller's own subscribers if its topic has any, and otherwise to the notebook."""

    def __init__(self) -> None:
        super().__init__()
        self._for_notebook = Journal()

    def take(self, publication: Publication) -> None:
        if not self.deliver(publication):
            self._for_notebook.add(None, [publication])

    def publish(self, topic: Topic[Record], record: Record) -> None:
        self.take(Publication(topic.name, record))

    async def read(self, cursor: int, wait: float) -> Page:
        return await self._for_notebook.read(cursor, wait)
