"""The process that owns a Ray cluster on this machine, and ends all of it when its owner goes."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from tpunb.cluster.local import fork_server
from tpunb.cluster.local.local_cluster import STOP_MARK
from tpunb.model.options import GRACE_SECONDS
from tpunb.process import hooks
from tpunb.process.environment import SAME_HASHES, worker_environment
from tpunb.process.machine.ending import end_all

_PR_SET_CHILD_SUBREAPER = 36
_CLIENT_SERVER_SECONDS = 30  # after which the cluster counts as up, for notebooks on its own nodes


def _is_alive(directory: Path) -> bool:
    """Returns whether the cluster's owner is still running.

    The owner's file is read every time, because it is rewritten when a named connection takes the cluster over.
    """
    if directory.name == "up":  # the node of `tpunb up` has no owner
        return directory.exists()
    try:
        pid, created = json.loads((directory / "owner").read_text())
        owner = psutil.Process(pid)
        return abs(owner.create_time() - created) < 2 and owner.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


def _next_to_speak(directory: Path, channels: list[Connection]) -> Any:
    """Waits for a channel that has a message, and returns it. Exits if the cluster's owner ends first."""
    while not (ready := multiprocessing.connection.wait(channels, 0.1)):
        if not _is_alive(directory):
            sys.exit()
    return ready[0]


def _publish(path: Path, text: str) -> None:
    """Writes a file so that no reader sees a part of it."""
    path.with_suffix(".tmp").write_text(text)
    path.with_suffix(".tmp").rename(path)


def _start_fork_server(nodes: list[dict[str, Any]]) -> None:
    """Starts the fork server, in the environment of the first node whose workers will use it, if there is one."""
    for node in nodes:
        env = worker_environment({**os.environ, **node["env"], **SAME_HASHES})
        if address := env.get(fork_server.ADDRESS_VARIABLE):
            fork_server.start(address, env, env["TPUNB_WORKING_DIRECTORY"])
            return


def _wait_for_client_server(node: dict[str, Any]) -> None:
    """Waits until a head answers at its ray:// port, which Ray opens only after the node is up."""
    if "join" in node or not node.get("client_port"):
        return
    deadline = time.monotonic() + _CLIENT_SERVER_SECONDS
    while time.monotonic() < deadline:
        try:
            return socket.create_connection((node.get("ip", "127.0.0.1"), node["client_port"]), 1).close()
        except OSError:
            time.sleep(0.05)


def _supervise(directory: Path) -> None:
    """Starts the nodes of the plan, publishes the address, and waits until the owner or all nodes have ended."""
    hooks.RAY_NODE.require()
    from tpunb.cluster.local.ray_node import run_node

    plan = json.loads((directory / "plan.json").read_text())
    context = multiprocessing.get_context("fork")
    channels, processes = [], []
    for number, node in enumerate(plan["nodes"]):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=run_node, args=(directory, number, node, theirs)))
        processes[-1].start()
        theirs.close()
        channels.append(ours)
    starting, address = list(channels), None
    while starting:
        progress = f"{len(channels) - len(starting)} of {len(channels)} nodes are up"
        _publish(directory / "progress.json", json.dumps({"text": progress}))
        channel = _next_to_speak(directory, starting)
        starting.remove(channel)
        address = channel.recv()
        if channel is channels[0]:  # the others need the head's address to begin
            for other in starting:
                other.send(address)
    _start_fork_server(plan["nodes"])  # its imports use the core that is idle while the controller starts
    _wait_for_client_server(plan["nodes"][0])
    node_pids = [process.pid for process in processes]
    ready = {"address": address, "nodes": node_pids}
    grace = plan["nodes"][0].get("grace", GRACE_SECONDS)
    signal.signal(signal.SIGTERM, lambda *_: _shut_down(directory, grace))
    _publish(directory / "ready.json", json.dumps(ready))
    while _is_alive(directory) and multiprocessing.active_children():  # which also reaps nodes that have ended
        if sys.platform == "linux":
            _reap_orphans(node_pids)
        time.sleep(0.2)


def _shut_down(directory: Path, grace: float) -> None:
    """Gives the nodes `grace` seconds in which their runs can save, unless `LocalCluster.stop` has sent the signal."""
    if (directory / STOP_MARK).exists() or not directory.exists() or not grace:
        _end(directory)
    if not signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.signal(signal.SIGALRM, lambda *_: _end(directory))
        signal.setitimer(signal.ITIMER_REAL, grace)
        for node in multiprocessing.active_children():
            node.terminate()  # which it takes as the order to drain


def _reap_orphans(nodes: list[int | None]) -> None:
    """Orphans come to this process. `multiprocessing` must reap the nodes itself, or it would take them to be alive."""
    with contextlib.suppress(ChildProcessError):  # no child is left
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid not in nodes:
            os.waitpid(ended.si_pid, 0)


def _end(directory: Path) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_all(lambda: psutil.Process().children(recursive=True))
    psutil.wait_procs(psutil.Process().children(), timeout=0)  # which reaps them
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)


def main() -> None:
    directory = Path(sys.argv[1])
    if sys.platform == "linux":  # orphans come to this process, so that it can end them too
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: _end(directory))  # an exception could be swallowed by Ray's imports
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # systemd sends it with SIGTERM, to all that a login has started
    fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_EX)  # shows that the directory is in use
    try:
        _supervise(directory)
    except EOFError:  # a node has ended, and has said why
        pass
    except Exception:
        traceback.print_exc()
    finally:
        _end(directory)


if __name__ == "__main__":
    main()
