"""Calls and one-way messages between a link and a peer."""

import asyncio
import contextlib
import random
import socket
import tracemalloc
from dataclasses import dataclass

import pytest

from tests.support.sockets import serving
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.process import log
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link
from tpunb.transport.messages import Call, FrameKind, encode, frame, handles
from tpunb.transport.peer import Peer

IDENTITY = Identity.create()


@dataclass
class Echo(Call):
    value: object


@dataclass
class Raise(Call):
    error: Exception


class Unhandled(Call):
    pass


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


class Handler:
    @handles(Echo)
    async def echo(self, message):
        return message.value

    @handles(Raise)
    def fail(self, message):
        raise message.error


@pytest.fixture
def link():
    with (
        serving(IDENTITY, lambda peer: Handler()) as (address, _),
        contextlib.closing(Link.dial(address, IDENTITY)) as link,
    ):
        yield link


def test_messages_of_any_size_arrive_whole_however_they_are_cut(link):
    rng = random.Random(0)
    values = [rng.randbytes(size) for size in (0, 1, 16_300, 16_384, 70_000, 3_000_000, 5)]
    stream = b"".join(frame(FrameKind.CALL, token, encode(Echo(value))) for token, value in enumerate(values))
    position = 0
    while position < len(stream):
        size = rng.choice([1, 7, 20_000, 300_000])
        link.sock.sendall(stream[position : position + size])
        position += size
    assert [link.receive() for _ in values] == values


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (Raise(ConnectError("as it was raised")), ConnectError, "^as it was raised$"),
        (Raise(KeyError("a slip")), TpunbError, "(?s)failed unexpectedly.*KeyError: 'a slip'"),
        (Echo(Unreadable()), TpunbError, "not a number"),
        (Unhandled(), TpunbError, r"no method marked @handles\(Unhandled\)"),
    ],
)
def test_a_bad_message_costs_only_itself(link, call, error, message):
    with pytest.raises(error, match=message):
        link.call(call)
    logged = log.recent().count("could not handle a message")
    link.send(call)  # as a one-way message
    assert link.call(Echo("still there")) == "still there"
    assert log.recent().count("could not handle a message") == logged + 1


def test_a_message_to_many_slow_readers_is_in_memory_once():
    peers, body = [], encode(bytes(20 * 2**20))
    with serving(IDENTITY, lambda peer: peers.append(peer) or Handler()) as (address, on_loop):
        links = [Link.dial(address, IDENTITY) for _ in range(8)]
        assert [link.call(Echo(n)) for n, link in enumerate(links)] == list(range(8))
        tracemalloc.start()
        on_loop(lambda: [peer.write(FrameKind.ONE_WAY, 0, body) for peer in peers])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < len(body) / 10
        assert all(link.receive_frame().body == body for link in links)


def test_calls_fail_when_the_other_end_closes_and_only_that_end_is_told():
    async def main():
        told, (ours, theirs) = [], socket.socketpair()
        caller, callee = Peer(ours, None), Peer(theirs, Handler())
        caller.on_close, callee.on_close = lambda: told.append("caller"), lambda: told.append("callee")
        assert await caller.call(Echo(1)) == 1
        callee.close()
        for _ in range(2):  # one that is waiting, and one that comes later
            with pytest.raises(ConnectionError):
                await caller.call(Echo(2))
        assert told == ["caller"]

    asyncio.run(main())
