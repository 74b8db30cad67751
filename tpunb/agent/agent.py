"""The actor that holds a host's chips and looks after its worker. It runs no user code."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil
import ray

from tpunb.agent import pip_env
from tpunb.agent.capture import Capture
from tpunb.agent.log_buffer import LogBuffer
from tpunb.agent.worker_process import WorkerProcess, node_environment
from tpunb.cluster.doctor import checks
from tpunb.cluster.doctor.diagnostics import describe_holder
from tpunb.cluster.launch import fork_server
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address, join_address
from tpunb.model.stacks import Stack
from tpunb.process.starting import PACKAGE_ROOT
from tpunb.protocol.requests import Request
from tpunb.transport.link import Link
from tpunb.transport.peer import Peer
from tpunb.transport.serialization import remember_source

BEAT_SECONDS = 1.0
CHIPS_FREE_SECONDS = 30.0
HOLDER_SECONDS = 5.0  # for a process that can be seen, which may be another connection's on its way out
_LAST_OUTPUT_BYTES = 32_000


class Agents:
    """One for each of the host's workers."""

    def __init__(self, ip: str, controller: Address, secret: bytes, tickets: list[str], key: str) -> None:
        self._agents = [Agent(ip, controller, secret, ticket, key) for ticket in tickets]
        signal.signal(signal.SIGTERM, self._pass_on)

    def _pass_on(self, *_: Any) -> None:
        """A node that is shutting down signals every process, and the workers must outlive that to save."""
        for agent in self._agents:
            agent.notify_preemption()


class Agent:
    def __init__(self, ip: str, controller: Address, secret: bytes, ticket: str, key: str) -> None:
        self._ip, self._ports = ip, checks.Ports(ip)
        self._log = LogBuffer()
        self._worker: WorkerProcess | None = None
        self._loading_pid: int | None = None  # the process in or under which a start is installing or importing
        self._ray_address = ray.get_runtime_context().gcs_address
        # For synced code. It has one name on all hosts, so that their tracebacks are the same.
        self._directory = f"{PACKAGE_ROOT}/synced-{key}"
        try:
            link = Link.dial(controller, secret)
        except OSError as error:
            raise ConnectError(
                f"{socket.gethostname()} has no way to the head's port {join_address(*controller)} ({error}). "
                "Allow all TCP between the cluster's nodes."
            ) from None
        threading.Thread(target=asyncio.run, args=(self._serve(link, ticket),), daemon=True).start()

    def notify_preemption(self) -> None:
        if self._worker:
            self._worker.notify_preemption()

    async def _serve(self, link: Link, ticket: str) -> None:
        loop = asyncio.get_running_loop()
        _, self._controller = await loop.create_connection(lambda: Peer(self), sock=link.sock)
        self._controller.notify("agent", ticket, self._ip)
        while not self._controller.closed:
            self._controller.notify("beat", self._loading_seconds())
            await asyncio.sleep(BEAT_SECONDS)
        await self.on_kill(self._controller)
        os._exit(0)

    def _loading_seconds(self) -> float:
        """The CPU time that shows a slow start to be moving. Once loaded, a worker may spin while it is stuck."""
        seconds = 0.0
        with contextlib.suppress(psutil.Error):  # it has just ended
            if self._loading_pid:
                loading = psutil.Process(self._loading_pid)
                processes = loading.children(recursive=True) + ([] if loading.pid == os.getpid() else [loading])
                seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
        return seconds

    @contextlib.contextmanager
    def _loading_in(self, pid: int) -> Iterator[None]:
        self._loading_pid = pid
        try:
            yield
        finally:
            self._loading_pid = None

    async def on_install(self, _: Peer, python: str | None, packages: tuple[str, ...], env: dict[str, str]) -> str:
        with self._loading_in(os.getpid()):
            return await asyncio.to_thread(pip_env.install, python, packages, node_environment() | env, self._directory)

    def on_listen(self, _: Peer) -> list[Address]:
        return self._ports.listen()

    async def on_reach(self, _: Peer, targets: list[Address]) -> tuple[str, ...]:
        return await asyncio.to_thread(checks.unreachable, targets)

    def on_stop_listening(self, _: Peer) -> None:
        self._ports.close()

    async def on_spawn(self, _: Peer, python: str | None, given: dict[str, str | None], settings: dict) -> Any:
        """Starts a fresh worker, and returns its greeting once it has imported the framework."""
        await self.on_kill(self._controller)
        await self._wait_for_chips()
        capture = Capture(self._log, settings["head_lines"], self._controller.notify)
        started_at = self._log.end
        # RAY_ADDRESS is so that Ray Data finds this cluster.
        merged = {**node_environment(), "RAY_ADDRESS": self._ray_address, **given}
        env = {name: value for name, value in merged.items() if value is not None}
        if (peers := settings.pop("peers")) and any(checks.is_proxy(name) for name in env):
            env["no_grpc_proxy"] = f"{peers},{env.get('no_grpc_proxy') or env.get('no_proxy', '')}".strip(",")
        server = None
        if (address := env.pop(fork_server.ADDRESS_VARIABLE, None)) and python is None and settings["backend"] == "jax":
            with self._loading_in(fork_server.server_pid(address)):
                server = await asyncio.to_thread(fork_server.connect, address)
        settings |= {"ip": self._ip, "directory": self._directory}
        try:
            worker = WorkerProcess(capture, python, env, settings, server)
        except OSError as error:
            capture.close()
            raise ConnectError(f"Can't start a worker on {socket.gethostname()}: {error}. Check --python.") from None

        def on_exit(cause: str) -> None:
            start = max(started_at, self._log.end - _LAST_OUTPUT_BYTES)
            output = self._log.read(start, _LAST_OUTPUT_BYTES)[1].decode(errors="replace")
            self._controller.notify("exited", cause, output)

        self._worker = worker
        await worker.watch(on_exit)
        with self._loading_in(worker.pid):
            return await self.on_ask(self._controller, "greet")

    async def _wait_for_chips(self) -> None:
        # The kernel frees them a few seconds after their owner exits, and libtpu doesn't retry.
        deadline = time.monotonic() + CHIPS_FREE_SECONDS
        while holders := await asyncio.to_thread(checks.holders):
            if time.monotonic() > deadline - (CHIPS_FREE_SECONDS - HOLDER_SECONDS) * bool(holders[0].pid):
                raise ConnectError(" ".join(f"On {socket.gethostname()}, {describe_holder(h)}." for h in holders))
            await asyncio.sleep(0.2)

    async def on_kill(self, _: Peer) -> None:
        if self._worker:
            await self._worker.kill()
        self._ports.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    async def on_ask(self, _: Peer, method: str, *args: Any) -> Any:
        assert self._worker
        try:
            return await self._worker.peer.call(method, *args)
        except ConnectionError:
            await asyncio.sleep(2)  # let the report of its exit, which has the cause, arrive first
            raise ConnectError("The worker has ended. Run %tpu_restart.") from None

    def on_request(self, _: Peer, request: Request) -> None:
        assert self._worker
        self._worker.peer.notify("request", request)
        if request.is_cell:  # to show its lines even when the worker can't
            remember_source(request.filename, request.args["code"].lstrip("\n").splitlines(keepends=True))

    def on_tell(self, _: Peer, method: str, *args: Any) -> None:
        assert self._worker
        self._worker.peer.notify(method, *args)

    async def on_stack(self, _: Peer) -> Stack:
        return await self._worker.stack() if self._worker else Stack(state="it has no worker yet")

    def on_log(self, _: Peer, start: int, size: int) -> tuple[int, bytes]:
        """A negative `start` counts from the end."""
        return self._log.read(start if start >= 0 else self._log.end + start, size)

    async def on_usage(self, _: Peer) -> dict[str, Any]:
        memory = psutil.virtual_memory()
        usage: dict[str, Any] = {"ram_total": memory.total}
        if worker := self._worker:
            with contextlib.suppress(psutil.Error, TimeoutError, ConnectionError):
                worker.watched.cpu_percent()
                await asyncio.sleep(0.1)
                usage |= {
                    "cpu_percent": worker.watched.cpu_percent(),
                    "ram": worker.watched.memory_info().rss,
                }
                usage |= await asyncio.wait_for(worker.peer.call("usage"), 1)
        return usage
