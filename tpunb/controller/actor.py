"""The controller as a Ray actor: it listens, and finds out who each caller is."""

from __future__ import annotations

import os
import signal
from concurrent.futures import Future

from tpunb.controller.connection import Connection
from tpunb.controller.fleet.draining import watch_for_draining
from tpunb.controller.host_api import HostApi
from tpunb.controller.notebook_api import NotebookApi
from tpunb.controller.tunnel import Tunnels
from tpunb.process.background import spawn, start_event_loop
from tpunb.process.log import logger
from tpunb.process.machine import oom
from tpunb.process.source import build
from tpunb.protocol import gateway, hosts, notebook, runs
from tpunb.protocol.requests import Earlier
from tpunb.transport.identity import Identity
from tpunb.transport.link import allow_many_sockets, listen
from tpunb.transport.messages import handles
from tpunb.transport.peer import Peer, accept_peers


class Controller:
    """Its own methods are called through Ray, on Ray's threads. All else happens on one event loop."""

    def __init__(self, ip: str, identity: Identity) -> None:
        allow_many_sockets()  # each rank has two here
        oom.spare_this_actor()
        # A machine that shuts down signals every process. If it is a host too, its worker needs this one to save.
        signal.signal(signal.SIGTERM, lambda *_: None)
        self._listener = listen(ip)
        self._contact = gateway.Contact((ip, self._listener.getsockname()[1]), identity, os.getpid())
        self._tunnels = Tunnels()
        started: Future[Connection] = Future()
        start_event_loop("controller", self._serve(started))
        self.connection = started.result(30)
        logger.info("The controller of %s is listening on port %d.", build(), self._contact.address[1])

    async def _serve(self, started: Future[Connection]) -> None:
        connection = Connection(self._contact.address, self._contact.identity)
        spawn(accept_peers(self._listener, self._contact.identity, lambda peer: Reception(connection, peer)))
        spawn(watch_for_draining(connection.fleet))
        started.set_result(connection)
        await connection.keep_time()

    @handles(gateway.GetContact)
    def get_contact(self, _: gateway.GetContact) -> gateway.Contact | None:
        return None if self.connection.is_ending else self._contact

    @handles(gateway.OpenTunnel)
    def open_tunnel(self, message: gateway.OpenTunnel) -> str:
        return self._tunnels.open(message.address)

    @handles(gateway.WriteTunnel)
    def write_tunnel(self, message: gateway.WriteTunnel) -> None:
        self._tunnels.write(message.key, message.data)

    @handles(gateway.ReadTunnel)
    def read_tunnel(self, message: gateway.ReadTunnel) -> bytes | None:
        return self._tunnels.read(message.key)

    @handles(gateway.CloseTunnel)
    def close_tunnel(self, message: gateway.CloseTunnel) -> None:
        self._tunnels.close(message.key)


class Reception:
    """Handles the first message on a socket, and gives the socket to the handler for that kind of caller."""

    def __init__(self, connection: Connection, peer: Peer) -> None:
        self._connection, self._peer = connection, peer

    @handles(notebook.Attach)
    def admit_notebook(self, message: notebook.Attach) -> None:
        self._connection.attach(self._peer, message)
        self._peer.handler = NotebookApi(self._connection, self._peer)

    @handles(hosts.AgentHello)
    def admit_agent(self, message: hosts.AgentHello) -> None:
        handle = self._connection.fleet.by_ticket.get(message.ticket)
        if handle is None:  # the agent belongs to a reservation that has been given up
            return self._peer.close()
        self._peer.handler = HostApi(self._connection, handle)
        self._peer.on_close = lambda: self._connection.health.lose_node(handle, "its node or its agent has gone")
        handle.admit_agent(self._peer, message.blob_store)

    @handles(hosts.VoterHello)
    def admit_voter(self, message: hosts.VoterHello) -> None:
        self._connection.scheduler.admit_voter(message.rank, self._peer)

    @handles(runs.JobWorkerHello)
    def admit_job_worker(self, message: runs.JobWorkerHello) -> Earlier:
        return self._connection.runs.job.admit(self._peer, message)
