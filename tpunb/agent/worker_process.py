"""One worker process, as its agent starts, watches and ends it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from tpunb.agent.capture import Capture
from tpunb.cluster.launch import fork_server
from tpunb.model.stacks import Stack
from tpunb.process.frames import parse_dump
from tpunb.process.starting import PACKAGE_ROOT, worker_environment
from tpunb.transport.link import Link
from tpunb.transport.peer import Peer

DUMP_SIGNAL = signal.SIGUSR2
_BOOT = """\
import sys
sys.path.insert(0, sys.argv[1])
import tpunb
del sys.path[0]
from tpunb.worker.main import main
main(sys.argv[2])
"""


def node_environment() -> dict[str, str]:
    """The environment that this Ray node was started in, before Ray edited it for an actor."""
    try:
        environment = psutil.Process(int(os.environ["RAY_RAYLET_PID"])).environ()
    except (KeyError, psutil.Error):
        environment = dict(os.environ)
    if environment.pop("RAY_LD_PRELOAD_ON_WORKERS", None) == "0":
        environment.pop("LD_PRELOAD", None)  # Ray's allocator, which it meant for the raylet alone
    return worker_environment(environment)


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(match[1])
    return 0


def explain_exit(status: int, out_of_memory: bool) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    if status == -signal.SIGKILL:
        if out_of_memory:
            return "its process was killed (SIGKILL) as the machine ran out of memory"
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


class WorkerProcess:
    peer: Peer

    def __init__(
        self, capture: Capture, python: str | None, env: dict[str, str], settings: dict, server: Link | None
    ) -> None:
        """`server` is a link to a fork server, which is asked for the process before an interpreter is started."""
        self._capture = capture
        self._dumps = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._oom_kills = _oom_kills()
        self._socket, theirs = socket.socketpair()
        settings = settings | {"link": theirs.fileno(), "dumps": self._dumps.fileno()}
        settings["mark"] = capture.mark.hex()
        descriptors = {1: capture.stdout, 2: capture.stderr} | {fd: fd for fd in (settings["link"], settings["dumps"])}
        cwd = env.pop("TPUNB_WORKING_DIRECTORY", None)
        launch = fork_server.Launch(_BOOT, [PACKAGE_ROOT, json.dumps(settings)], env, cwd, descriptors)
        with theirs:
            forked = fork_server.fork(server, launch) if server else None
            self._process = forked or _start_interpreter(python or sys.executable, launch)
        self.pid = self._process.pid
        self.watched = psutil.Process(self.pid)
        self._ended = asyncio.Event()
        self._on_exit: Callable[[str], None] | None = None

    async def watch(self, on_exit: Callable[[str], None]) -> None:
        self._on_exit = on_exit
        loop = asyncio.get_running_loop()
        _, self.peer = await loop.create_unix_connection(lambda: Peer(None), sock=self._socket)

        def wait() -> None:
            loop.call_soon_threadsafe(self._exited, self._process.wait())

        threading.Thread(target=wait, daemon=True).start()

    def _exited(self, status: int) -> None:
        self._kill_group()
        self._dumps.seek(0)
        self._capture.close("".join(self._dumps.read().partition("Fatal Python error")[1:]))
        self._dumps.close()
        self.peer.close()
        self._ended.set()
        if self._on_exit:
            self._on_exit(explain_exit(status, _oom_kills() > self._oom_kills))

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def notify_preemption(self) -> None:
        self._process.terminate()

    async def kill(self) -> None:
        """Ends the worker and what it started. Only an exit reliably frees the chips."""
        self._on_exit = None
        if not self._ended.is_set():
            self._kill_group()
            await self._ended.wait()

    async def stack(self) -> Stack:
        if self._ended.is_set():
            return Stack(state="its process has ended")
        with contextlib.suppress(TimeoutError, ConnectionError):
            return await asyncio.wait_for(self.peer.call("stack"), 1)
        try:
            if self.watched.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return Stack(state=f"its process ({self.pid}) is stopped, by SIGSTOP or a debugger")
            # Reading frames without the GIL is only safe while they can't change, as now.
            self._dumps.truncate(0)
            self.watched.send_signal(DUMP_SIGNAL)
            await asyncio.sleep(0.3)
            self._dumps.seek(0)
            return Stack(parse_dump(self._dumps.read()), state="native code holds the GIL")
        except (psutil.Error, ValueError):
            return Stack(state="its process has ended")
