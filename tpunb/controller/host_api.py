"""Handles what one rank's agent sends. `protocol/hosts.py` describes the messages."""

from __future__ import annotations

import time

from tpunb.controller.connection import Connection
from tpunb.controller.fleet.rank_handle import Loss, RankHandle
from tpunb.protocol import hosts
from tpunb.protocol.topics import Publication
from tpunb.transport.messages import handles


class HostApi:
    def __init__(self, connection: Connection, handle: RankHandle) -> None:
        self._connection, self._handle = connection, handle

    @handles(hosts.Heartbeat)
    def beat(self, message: hosts.Heartbeat) -> None:
        self._handle.heard_at, self._handle.loading_seconds = time.monotonic(), message.loading_seconds

    @handles(hosts.RequestOutput)
    def output(self, message: hosts.RequestOutput) -> None:
        self._connection.scheduler.output(self._handle, message.request_id, message.records)

    @handles(hosts.RequestDone)
    def done(self, message: hosts.RequestDone) -> None:
        if not self._connection.health.broken:  # or else the request is about to fail with the report of the loss
            self._connection.scheduler.done(self._handle, message)

    @handles(Publication)
    def publish(self, message: Publication) -> None:
        self._connection.topics.take(message)

    @handles(hosts.WorkerExited)
    def worker_exited(self, message: hosts.WorkerExited) -> None:
        self._connection.health.lose(self._handle, Loss(message.cause, message.output, message.has_followed_a_peer))
