"""Starts a simulation's workers as copies of one process that has already imported JAX.

Real hosts each import JAX on their own cores. Simulated ones share a few, and the imports would be most of a connect or
a restart. The server only copies itself where the result is what a fresh interpreter would be; otherwise it declines,
and the agent starts one.

For each request the server forks a monitor, and the monitor forks the worker. The monitor tells the agent how the
worker ended, and ends with the agent, so it stands where the worker's parent would.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import io
import os
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import astuple, dataclass
from pathlib import Path

from tpunb.process.entry_points import FORK_SERVER
from tpunb.process.source import PACKAGE_ROOT
from tpunb.transport.link import Link

# A cluster may have been started by another version of tpunb. Raise the number whenever the server's messages or their
# frames change, so that an agent ignores a server that it can't talk to.
ADDRESS_VARIABLE = "TPUNB_FORK_SERVER_2"
_PRELOADED = ("jax", "IPython.core.completer", "IPython.core.interactiveshell", "asyncio", "cloudpickle", "psutil")
# Hosts differ in these, and nothing that is preloaded reads them while it is imported.
_READ_LATER = (
    *("TPU_ACCELERATOR_TYPE", "TPU_NAME", "TPU_TOPOLOGY", "TPU_WORKER_ID"),
    *("MEGASCALE_", "PWD", "RAY_", "TPUNB_", "no_grpc_proxy"),
)
# `serve` returns only in a worker. That one then imports its own tpunb, which may be another version than the server's.
_BOOT = f"""\
import sys
sys.path.insert(0, sys.argv[1])
from {FORK_SERVER.module} import {FORK_SERVER.name} as serve
del sys.path[0]
code = serve(int(sys.argv[2]))
for name in [name for name in sys.modules if name.partition(".")[0] == "tpunb"]:
    del sys.modules[name]
exec(code)
"""


@dataclass(frozen=True)
class Launch:
    """The code, arguments and surroundings with which `python -u -c CODE ARG...` would be started."""

    code: str
    args: list[str]
    env: dict[str, str]
    cwd: str | None
    descriptors: dict[int, int]  # maps each file descriptor of the new process to the agent's descriptor


def start(address: str, env: dict[str, str], cwd: str) -> subprocess.Popen[bytes]:
    """Starts the server. It listens from now on, and answers once it has done its imports."""
    with socket.create_server(address, family=socket.AF_UNIX, backlog=4096) as listener:
        command = [sys.executable, "-u", "-c", _BOOT, PACKAGE_ROOT, str(listener.fileno())]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env, cwd=cwd, pass_fds=[listener.fileno()])
    Path(f"{address}.pid").write_text(str(server.pid))
    return server


def server_pid(address: str) -> int:
    return int(Path(f"{address}.pid").read_text())


class ForkedProcess:
    """The agent's handle for a worker that the server forked. It has the parts of `Popen` that the agent uses."""

    def __init__(self, monitor: Link, pid: int) -> None:
        self._monitor, self.pid = monitor, pid

    def wait(self) -> int:
        with contextlib.closing(self._monitor):
            try:
                return self._monitor.receive()
            except ConnectionError:  # the monitor was killed, which kills its worker
                return -signal.SIGKILL

    def terminate(self) -> None:
        with contextlib.suppress(ProcessLookupError):  # the worker has already ended
            os.kill(self.pid, signal.SIGTERM)


def connect(address: str) -> Link | None:
    """Waits until the server has done its imports, and gives a link for one request. None means that it is gone."""
    monitor = Link(socket.socket(socket.AF_UNIX))
    try:
        monitor.sock.connect(address)
        monitor.receive()
        return monitor
    except OSError:
        monitor.close()
        return None


def fork(monitor: Link, launch: Launch) -> ForkedProcess | None:
    """Asks for a process. None means that the server has declined, and a fresh interpreter is needed."""
    try:
        socket.send_fds(monitor.sock, [b"."], list(launch.descriptors.values()))
        monitor.send(astuple(launch))
        return ForkedProcess(monitor, monitor.receive())
    except OSError:
        monitor.close()
        return None


def _installed() -> list[object]:
    """Returns the paths and modification times of the imported modules and the installed packages.

    The result changes when a package is upgraded, edited or added in a way that a running interpreter would miss.
    """
    module_files = [vars(module).get("__file__") for module in list(sys.modules.values())]
    files = [path for path in module_files if path]
    ours = str(Path(PACKAGE_ROOT, "tpunb"))
    folders = [Path(folder) for folder in sys.path if folder]
    packages = [str(path) for folder in folders for kind in ("*.dist-info", "*.pth") for path in folder.glob(kind)]
    found = (path for path in (*files, *packages) if not path.startswith(ours) and os.path.exists(path))
    return [(path, os.stat(path).st_mtime_ns) for path in found]


def serve(descriptor: int) -> str:
    """Serves requests for ever. It returns only in a new worker, with the code that the worker is to run."""
    first_env, listener = dict(os.environ), socket.socket(fileno=descriptor)
    for name in _PRELOADED:
        importlib.import_module(name)
    installed = _installed()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that monitors need no reaping
    while True:
        connection = listener.accept()[0]
        if os.fork() == 0:
            break
        connection.close()

    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    agent = Link(connection)
    try:
        agent.send("ready")
        received = socket.recv_fds(connection, 1, 16)[1]
        launch = Launch(*agent.receive())
    except OSError:  # the start was cancelled
        os._exit(0)
    changed = {name for name, _ in first_env.items() ^ launch.env.items()}
    if not all(name.startswith(_READ_LATER) for name in changed) or _installed() != installed:
        os._exit(0)
    if pid := os.fork():
        _monitor(agent, pid, received)
    os.setsid()  # before the agent knows of it, as the agent ends a worker's whole session
    agent.send(os.getpid())
    agent.close()
    _become(launch, received, changed)
    return launch.code


def _monitor(agent: Link, pid: int, received: list[int]) -> None:
    """Tells the agent how the worker ended, or kills the worker if the agent goes first. It never returns."""

    def end_with_the_agent() -> None:
        with contextlib.suppress(OSError):  # the worker may have ended, and the link may be closed
            agent.read_some()
            os.kill(pid, signal.SIGKILL)

    try:
        for descriptor in received:
            os.close(descriptor)
        threading.Thread(target=end_with_the_agent, daemon=True).start()
        agent.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(launch: Launch, received: list[int], changed: set[str]) -> None:
    """Gives this forked process the descriptors, environment, directory and arguments that `launch` asks for."""
    # The descriptors are first moved out of the way, as one may have arrived under the number that another needs.
    spares = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(launch.descriptors) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for number, spare in zip(launch.descriptors, spares):
        os.dup2(spare, number)
        os.close(spare)
    for number, name in ((1, "stdout"), (2, "stderr")):  # the old objects remember that they were files, not pipes
        old, raw = getattr(sys, name), io.FileIO(number, "w", closefd=False)
        stream = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    for name in changed:  # the others stay as the imports left them
        if name in launch.env:
            os.environ[name] = launch.env[name]
        else:
            os.environ.pop(name, None)
    if launch.cwd:
        os.chdir(launch.cwd)
    sys.argv = ["-c", *launch.args]
    importlib.invalidate_caches()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # or every host would draw the same "random" numbers
