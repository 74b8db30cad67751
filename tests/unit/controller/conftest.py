"""A real connection, with its scheduler and its runs, whose agents only note what they are sent."""

import asyncio
import pickle

import pytest

from tpunb.controller.connection import Connection
from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.guard.channel import Ballot
from tpunb.model.generations import parse_type
from tpunb.model.hosts import SliceInfo
from tpunb.protocol.hosts import RequestDone, RunRequest
from tpunb.protocol.requests import Reply, Request
from tpunb.transport.serialization import wrap


class FakePeer:
    def __init__(self):
        self.sent, self.handler, self.on_close = [], None, None

    def write(self, kind, token, body):
        self.sent.append(pickle.loads(body))


class Hosts:
    def __init__(self, connection):
        self.connection, self._votes = connection, 0
        fleet = connection.fleet
        fleet.ranks = [RankHandle(rank, rank, rank=rank, agent=FakePeer()) for rank in range(2)]
        fleet.info = SliceInfo("fake", parse_type("v4-16"), True, "", (), ())
        self.voters = [FakePeer(), FakePeer()]
        for rank, peer in enumerate(self.voters):
            connection.scheduler.admit_voter(rank, peer)

    def started(self, rank=0):
        sent = self.connection.fleet.ranks[rank].agent.sent
        return [message.request.id for message in sent if isinstance(message, RunRequest)]

    def vote(self, request_id, vote):
        """Has both ranks cast the vote, and returns rank 0's answer."""
        self._votes += 1
        for peer in self.voters:
            peer.handler.vote(Ballot(request_id, self._votes, vote))
        return self.voters[0].sent[-1]

    def finish(self, request_id, ranks=(0, 1), records=()):
        for rank in ranks:
            self.connection.scheduler.done(
                self.connection.fleet.ranks[rank], RequestDone(request_id, list(records), Reply())
            )


def request(request_id, **options):
    return Request(request_id, "session", "Test", wrap(None), **options)


@pytest.fixture
def play():
    """Runs `scene(connection, hosts)` on an event loop."""

    def run(scene):
        async def main():
            connection = Connection(("127.0.0.1", 0), None)
            await scene(connection, Hosts(connection))

        asyncio.run(main())

    return run
