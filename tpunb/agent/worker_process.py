"""One worker process, as its agent starts, watches and ends it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import TypeVar

import psutil

from tpunb.agent.capture import Capture
from tpunb.agent.sweeper import Sweeper
from tpunb.cluster.local import fork_server
from tpunb.model.errors import ConnectError
from tpunb.model.stacks import Stack
from tpunb.model.status import HostUsage
from tpunb.process.background import log_errors, spawn, start_thread
from tpunb.process.entry_points import WORKER
from tpunb.process.frames import parse_dump
from tpunb.process.machine import oom
from tpunb.process.source import PACKAGE_ROOT
from tpunb.protocol.hosts import DUMP_SIGNAL, ReadDeviceUsage, ReadFailedHooks, ReadStack, WorkerSettings
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.link import Link
from tpunb.transport.messages import Call
from tpunb.transport.peer import Peer

Result = TypeVar("Result")
_WATCH_SECONDS = 0.1


def explain_exit(status: int, out_of_memory: bool) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    if status == -signal.SIGKILL:
        if out_of_memory:
            return "its process was killed (SIGKILL) as the host ran out of memory"
        return "its process was killed (SIGKILL), by another process or for using too much memory"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"its process ended with {name} ({signal.strsignal(-status)})"


def _start_interpreter(python: str, launch: fork_server.Launch) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [python, "-u", "-c", launch.code, *launch.args],
        stdin=subprocess.DEVNULL,
        stdout=launch.descriptors[1],
        stderr=launch.descriptors[2],
        env=launch.env,
        cwd=launch.cwd,
        pass_fds=[number for number in launch.descriptors if number > 2],
        start_new_session=True,
    )


@dataclasses.dataclass(frozen=True)
class WorkerLaunch:
    backend: str
    python: str | None  # None is the agent's own
    env: dict[str, str]
    sync_directory: str
    fork_server: Link | None  # if given, it is asked for the process before an interpreter is started


class WorkerProcess:
    """Create it on the agent's event loop. `on_exit` is told the cause if the worker ends without being killed."""

    def __init__(
        self, launch: WorkerLaunch, capture: Capture, blobs: BlobStore, sweeper: Sweeper, on_exit: Callable[[str], None]
    ) -> None:
        self._capture = capture
        self._on_exit: Callable[[str], None] | None = on_exit
        self._dumps = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._oom_kills, self._has_filled_container = oom.count_kills(), False
        self._ended, self._swept = asyncio.Event(), asyncio.Event()
        ours, theirs = socket.socketpair()
        with theirs, blobs.open_door() as door:
            inherited = theirs.fileno(), door.fileno(), self._dumps.fileno()
            ip, blob_port = blobs.address
            settings = WorkerSettings(
                launch.backend, ip, blob_port, launch.sync_directory, capture.mark.hex(), *inherited
            )
            args = [PACKAGE_ROOT, json.dumps(dataclasses.asdict(settings))]
            descriptors = {1: capture.stdout, 2: capture.stderr} | {number: number for number in inherited}
            env = dict(launch.env)
            cwd = env.pop("TPUNB_WORKING_DIRECTORY", None)
            command = fork_server.Launch(WORKER.code, args, env, cwd, descriptors)
            forked = fork_server.fork(launch.fork_server, command) if launch.fork_server else None
            self._process = forked or _start_interpreter(launch.python or sys.executable, command)
        self.pid = self._process.pid
        sweeper.watch(self.pid)
        oom.offer_first(self.pid)
        self.peer = Peer(ours, handler=None)  # a worker only answers here; all else comes through its pipe
        capture.to_worker = self.peer.send
        self._watched = psutil.Process(self.pid)
        loop = asyncio.get_running_loop()

        def reap() -> None:
            loop.call_soon_threadsafe(self._exited, self._process.wait())
            with log_errors("ending what the worker has started"):
                sweeper.sweep(self.pid)
            loop.call_soon_threadsafe(self._swept.set)

        start_thread("reaper", reap)
        if oom.kills_whole_container():
            spawn(self._kill_before_the_kernel_does())

    async def _kill_before_the_kernel_does(self) -> None:
        while not self._ended.is_set():
            if oom.is_about_to_kill():
                self._has_filled_container = True
                return self._kill()
            await asyncio.sleep(_WATCH_SECONDS)

    async def call(self, call: Call[Result]) -> Result:
        try:
            return await self.peer.call(call)
        except ConnectionError:
            await asyncio.sleep(2)  # so that the report of its exit, which has the cause, arrives first
            raise ConnectError("The worker has ended. Run %tpu_restart.") from None

    def _exited(self, status: int) -> None:
        self._dumps.seek(0)
        self._capture.close("".join(self._dumps.read().partition("Fatal Python error")[1:]))
        self._dumps.close()
        self.peer.close()
        self._ended.set()
        if self._on_exit:
            self._on_exit(explain_exit(status, self._has_filled_container or oom.count_kills() > self._oom_kills))

    def _kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):  # it has ended already
            self._watched.kill()

    async def kill(self) -> None:
        """Ends the worker and what it started. Only an exit reliably frees the chips."""
        self._on_exit = None
        self._kill()
        await self._swept.wait()

    def directory(self) -> str | None:
        """The worker's working directory, while it lives."""
        try:
            return None if self._ended.is_set() else self._watched.cwd()
        except psutil.Error:
            return None

    def _is_stopped(self) -> bool:
        return self._watched.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    async def stack(self) -> Stack:
        """Where the worker is, also when it can't say so itself."""
        if self._ended.is_set():
            return Stack(state="its process has ended")
        with contextlib.suppress(TimeoutError, ConnectionError):  # then it is found out from outside, below
            return await asyncio.wait_for(self.peer.call(ReadStack()), 1)
        try:
            if self._is_stopped():
                return Stack(state=f"its process ({self.pid}) is stopped, by SIGSTOP or a debugger")
            # Reading frames without the GIL is only safe while they can't change, as now.
            self._dumps.truncate(0)
            self._watched.send_signal(DUMP_SIGNAL)
            await asyncio.sleep(0.3)
            self._dumps.seek(0)
            return Stack(parse_dump(self._dumps.read()), state="native code holds the GIL")
        except (psutil.Error, ValueError):
            return Stack(state="its process has ended")

    async def usage(self, ram_total: int) -> HostUsage:
        usage = HostUsage(ram_total)
        with contextlib.suppress(psutil.Error, TimeoutError, ConnectionError):  # what can't be read shows as unknown
            self._watched.cpu_percent()  # which measures from this call to the next
            await asyncio.sleep(0.1)
            usage = HostUsage(
                ram_total, self._watched.memory_info().rss, self._watched.cpu_percent(), self._is_stopped()
            )
            if not usage.is_stopped:
                calls = asyncio.gather(self.peer.call(ReadDeviceUsage()), self.peer.call(ReadFailedHooks()))
                devices, failed_hooks = await asyncio.wait_for(calls, 1)
                usage = dataclasses.replace(usage, devices=devices, failed_hooks=failed_hooks)
        return usage
