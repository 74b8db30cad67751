"""The actor that holds a host's chips and looks after its worker. It runs no user code, so it always answers."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import ray

from tpunb.agent.capture import Capture
from tpunb.agent.files import Files
from tpunb.agent.log_buffer import LogBuffer
from tpunb.agent.pip_env import PipEnvironments
from tpunb.agent.sweeper import Sweeper
from tpunb.agent.worker_process import WorkerLaunch, WorkerProcess
from tpunb.backends.specs import JAX
from tpunb.cluster.doctor import checks
from tpunb.cluster.doctor.diagnostics import describe_holder
from tpunb.cluster.doctor.examiner import ListenOnPorts, StopListening, TryPorts
from tpunb.cluster.local import fork_server
from tpunb.files.working_copy import WorkingCopy
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address, join_address
from tpunb.model.stacks import Stack
from tpunb.model.status import HostUsage
from tpunb.process import log
from tpunb.process.background import log_errors, start_event_loop
from tpunb.process.environment import node_environment
from tpunb.process.machine import memory, oom
from tpunb.process.source import PACKAGE_ROOT
from tpunb.protocol import hosts
from tpunb.protocol.files import FileCall
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.blobs import DropBlobs
from tpunb.transport.identity import Identity
from tpunb.transport.link import Link, allow_many_sockets
from tpunb.transport.messages import Call, handles
from tpunb.transport.peer import Peer
from tpunb.transport.serialization import remember_source
from tpunb.transport.vault import Listing, ListVersions, ReleaseSeries

BEAT_SECONDS = 1.0
CHIPS_FREE_SECONDS = 30.0
HOLDER_SECONDS = 5.0  # for a process that can be seen, which may be another connection's on its way out


class Agents:
    """The Ray actor. It has one agent for each of the host's workers."""

    def __init__(self, ip: str, controller: Address, identity: Identity, tickets: list[str], key: str) -> None:
        allow_many_sockets()  # in a broadcast, every other host may call this one at once
        oom.spare_this_actor()
        self._agents = [Agent(ip, controller, identity, ticket, key) for ticket in tickets]
        signal.signal(signal.SIGTERM, self._note_shutdown)

    def _note_shutdown(self, *_: Any) -> None:
        """A machine that shuts down signals every process. The workers need this one while they save."""
        for agent in self._agents:
            agent.is_shutting_down = True


class Agent:
    """Answers the controller for one rank, on an event loop of its own."""

    def __init__(self, ip: str, controller: Address, identity: Identity, ticket: str, key: str) -> None:
        self._ip, self._ports = ip, checks.Ports(ip)
        self._output, self._blobs = LogBuffer(), BlobStore(ip, identity)
        self._files = Files(self._blobs, self._present_directory)
        self._working_directory = node_environment().get("TPUNB_WORKING_DIRECTORY") or os.getcwd()  # a worker's first
        self._pip = PipEnvironments(PACKAGE_ROOT, connection=key)
        self._worker: WorkerProcess | None = None
        self._sweeper = Sweeper()
        self.is_shutting_down = False
        self._loading: Callable[[], list[psutil.Process]] | None = None  # lists what a start is installing or importing
        self._ray_address = ray.get_runtime_context().gcs_address
        # It has one name on all hosts, so that their tracebacks are the same.
        self._sync_directory = f"{PACKAGE_ROOT}/synced-{key}"
        try:
            link = Link.dial(controller, identity, is_crowded=True)
        except OSError as error:
            raise ConnectError(
                f"{socket.gethostname()} has no way to the head's port {join_address(*controller)} ({error}). "
                "Allow all TCP between the cluster's nodes."
            ) from None
        start_event_loop("agent", self._serve(link, ticket))

    async def _serve(self, link: Link, ticket: str) -> None:
        try:
            self._controller = Peer(link.sock, self)
            self._controller.send(hosts.AgentHello(ticket, self._blobs.address))
            while not self._controller.closed:
                with log_errors("sending a heartbeat"):
                    self._controller.send(hosts.Heartbeat(self._loading_seconds()))
                await asyncio.sleep(BEAT_SECONDS)
            await self._stop_worker()
        finally:
            os._exit(0)  # without a controller, nothing else would give the chips back

    def _loading_seconds(self) -> float:
        """The CPU time that shows a slow start to be moving. Once loaded, a worker may spin while it is stuck."""
        try:
            times = [process.cpu_times() for process in self._loading()] if self._loading else []
        except psutil.Error:  # one has just ended
            return 0.0
        return sum(spent.user + spent.system for spent in times)

    @contextlib.contextmanager
    def _loading_in(self, processes: Callable[[], list[psutil.Process]]) -> Iterator[None]:
        self._loading = processes
        try:
            yield
        finally:
            self._loading = None

    # Starting and stopping.

    @handles(hosts.InstallPackages)
    async def install(self, message: hosts.InstallPackages) -> str:
        with self._loading_in(lambda: psutil.Process().children(recursive=True)):
            env = node_environment() | message.env
            return await asyncio.to_thread(self._pip.install, message.python, message.packages, env)

    @handles(ListenOnPorts)
    def listen_on_ports(self, _: ListenOnPorts) -> list[Address]:
        return self._ports.listen()

    @handles(TryPorts)
    async def try_ports(self, message: TryPorts) -> tuple[str, ...]:
        return await asyncio.to_thread(checks.unreachable, message.targets)

    @handles(StopListening)
    def stop_listening(self, _: StopListening) -> None:
        self._ports.close()

    @handles(hosts.SpawnWorker)
    async def spawn_worker(self, message: hosts.SpawnWorker) -> hosts.Greeting:
        await self._stop_worker()
        await _wait_for_chips()
        env = self._worker_environment(message)
        server_address, server = env.pop(fork_server.ADDRESS_VARIABLE, None), None
        if server_address and message.python is None and message.backend == JAX.name:
            with self._loading_in(lambda: _family(fork_server.server_pid(server_address))):
                server = await asyncio.to_thread(fork_server.connect, server_address)
        capture = Capture(self._output, message.head_lines, self._controller.send)

        def report_exit(cause: str) -> None:
            log.logger.warning("The worker is gone: %s.", cause)
            self._controller.send(hosts.WorkerExited(cause, capture.last_output(), capture.has_followed_a_peer))

        launch = WorkerLaunch(message.backend, message.python, env, self._sync_directory, server)
        try:
            worker = self._worker = WorkerProcess(launch, capture, self._blobs, self._sweeper, report_exit)
        except OSError as error:
            capture.close()
            raise ConnectError(f"Can't start a worker on {socket.gethostname()}: {error}. Check --python.") from None
        log.logger.info("Started a worker as process %d.", worker.pid)
        with self._loading_in(lambda: _family(worker.pid)):
            return await worker.call(hosts.Greet())

    def _worker_environment(self, message: hosts.SpawnWorker) -> dict[str, str]:
        # RAY_ADDRESS is so that Ray Data finds this cluster.
        merged = {**node_environment(), "RAY_ADDRESS": self._ray_address, **message.env}
        env = {name: value for name, value in merged.items() if value is not None}
        if any(checks.is_proxy(name) for name in env):
            exempt = env.get("no_grpc_proxy") or env.get("no_proxy", "")
            env["no_grpc_proxy"] = ",".join([*message.peers, exempt]).strip(",")
        return env

    @handles(hosts.StopWorker)
    async def stop_worker(self, _: hosts.StopWorker) -> None:
        await self._stop_worker()

    async def _stop_worker(self) -> None:
        if self._worker:
            await self._worker.kill()
        self._ports.close()
        self._blobs.clear()
        shutil.rmtree(self._sync_directory, ignore_errors=True)
        with log_errors("removing the copies of synced files"):
            await asyncio.to_thread(WorkingCopy(Path(self._working_directory)).clear)

    # Work.

    @handles(hosts.RunRequest)
    def run_request(self, message: hosts.RunRequest) -> None:
        assert self._worker
        self._worker.peer.send(message)
        if message.request.source is not None:  # to show its lines even when the worker can't
            remember_source(message.request.filename, message.request.source.splitlines(keepends=True))

    @handles(hosts.ForWorker)
    def pass_on(self, message: hosts.ForWorker) -> Any:
        if self._worker is None:
            raise ConnectError("This host has no worker. Run %tpu_restart.")
        if isinstance(message, Call):
            return self._worker.call(message)
        return self._worker.peer.send(message)

    @handles(hosts.NodeIsLeaving)
    def give_notice(self, message: hosts.NodeIsLeaving) -> None:
        if self._worker and not self.is_shutting_down:  # some scripts take a second SIGTERM as an order to quit
            self._worker.peer.send(message)

    @handles(DropBlobs)
    def drop_blobs(self, message: DropBlobs) -> None:
        self._blobs.drop(message.owner)

    @handles(ReleaseSeries)
    def release_series(self, message: ReleaseSeries) -> None:
        self._blobs.vault.release(message.series)

    # Questions.

    @handles(ListVersions)
    def list_versions(self, _: ListVersions) -> dict[str, Listing]:
        return self._blobs.vault.listings()

    @handles(hosts.ReadStack)
    async def read_stack(self, _: hosts.ReadStack) -> Stack:
        return await self._worker.stack() if self._worker else Stack(state="it has no worker yet")

    @handles(hosts.ReadUsage)
    async def read_usage(self, _: hosts.ReadUsage) -> HostUsage:
        ram_total = memory.measure().total
        return await self._worker.usage(ram_total) if self._worker else HostUsage(ram_total)

    @handles(hosts.ReadLog)
    def read_log(self, message: hosts.ReadLog) -> hosts.LogPart:
        return self._output.read(message.start, message.size)

    @handles(hosts.ReadLogTail)
    async def read_log_tail(self, message: hosts.ReadLogTail) -> bytes:
        return await asyncio.to_thread(self._output.tail, message.count, message.text)

    @handles(FileCall)
    async def answer_about_files(self, message: FileCall[Any]) -> Any:
        return await self._files.answer(message)

    def _present_directory(self) -> str:
        return (self._worker and self._worker.directory()) or self._working_directory

    @handles(hosts.ReadHostLog)
    def read_host_log(self, _: hosts.ReadHostLog) -> str:
        return log.recent()


def _family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


async def _wait_for_chips() -> None:
    """The kernel frees the chips a few seconds after their owner exits, and libtpu doesn't retry."""
    start = time.monotonic()
    while holders := await asyncio.to_thread(checks.holders):
        if time.monotonic() - start > (HOLDER_SECONDS if holders[0].pid else CHIPS_FREE_SECONDS):
            raise ConnectError(" ".join(f"On {socket.gethostname()}, {describe_holder(h)}." for h in holders))
        await asyncio.sleep(0.2)
