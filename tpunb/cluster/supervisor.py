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
from typing import Any

import psutil

from tpunb.cluster.addresses import route_to
from tpunb.records.hosts import join_address

_PR_SET_CHILD_SUBREAPER = 36
_OBJECT_STORE_BYTES = 512 * 2**20  # on loopback, where many nodes share a machine
HEAD_WAIT_SECONDS = 3600


def _wait_for_head(host: str, port: int) -> tuple[str, str]:
    """Its address, and this machine's on the way there. Hosts start in any order, and a pod's name comes with it."""
    deadline = time.monotonic() + HEAD_WAIT_SECONDS
    while True:
        try:
            theirs, ours = route_to(host)
            socket.create_connection((theirs, port), 5).close()
            return join_address(theirs, port), ours
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"The head at {host}:{port} did not answer within an hour ({error}).")
            time.sleep(0.5)


def _run_node(directory: Path, number: int, node: dict[str, Any], channel: Connection) -> None:
    """Starts one Ray node. Each has its own process, as Ray reads a node's labels from the environment."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **options: Any) -> None:
            """Even with the dashboard off, this process would ask cloud metadata servers where it is."""

    supervisor = os.getppid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(node["env"])
    is_head = number == 0 and "join" not in node
    options = {
        "node_ip_address": node.get("ip", "127.0.0.1"),
        "num_cpus": node["cpus"],
        "num_gpus": 0,
        "resources": node["resources"],
        "labels": node["labels"],
        "object_store_memory": None if "ip" in node else _OBJECT_STORE_BYTES,
        "min_worker_port": 0,
        "max_worker_port": 0,
        "node_manager_port": 0,
        "dashboard_agent_listen_port": 0,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        # Nodes that start together would otherwise pick the same names.
        "plasma_store_socket_name": str(directory / f"store{number}"),
        "raylet_socket_name": str(directory / f"raylet{number}"),
    }
    if is_head:
        options |= {"temp_dir": str(directory / "ray"), "ray_client_server_port": node.get("client_port")}
        options["gcs_server_port"] = node.get("port")
        start_raylet = QuietNode.start_ray_processes

        def announce_then_start(self: Any) -> None:
            channel.send(self.gcs_address)
            start_raylet(self)

        QuietNode.start_ray_processes = announce_then_start
    elif "join" in node:
        options["gcs_address"], options["node_ip_address"] = _wait_for_head(*node["join"])
        options["temp_dir"] = str(directory / "ray")  # the head's path may belong to another user here
        (directory / "joining").touch()
        channel.send(options["gcs_address"])
    else:
        options["gcs_address"] = channel.recv()
    started = QuietNode(RayParams(**options), head=is_head, shutdown_at_exit=False)
    channel.send(started.node_id)
    while os.getppid() == supervisor:  # Ray's processes end with this one
        time.sleep(0.5)
        if "ip" in node and {"raylet", "gcs_server"} & {kind for kind, _ in started.dead_processes()}:
            sys.exit("Ray has ended on this host, probably because its head is gone.")
    shutil.rmtree(directory, ignore_errors=True)


def _is_alive(directory: Path) -> bool:
    """Whether the owner is. The file is rewritten when a named connection takes the cluster over."""
    if directory.name == "up":  # it has none
        return directory.exists()
    try:
        pid, created = json.loads((directory / "owner").read_text())
        owner = psutil.Process(pid)
        return abs(owner.create_time() - created) < 2 and owner.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


def _receive(directory: Path, channel: Connection) -> Any:
    while not channel.poll(0.1):
        if not _is_alive(directory):
            sys.exit()
    return channel.recv()


def _demote_rays_agents() -> None:
    """In older Ray, each node's two are still loading now, and would starve the actors, which Ray runs at nice 15."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(part.endswith(("dashboard/agent.py", "runtime_env/agent/main.py")) for part in process.cmdline()):
                process.nice(19)


def _supervise(directory: Path) -> None:
    import ray._private.node  # noqa: F401  (imported once, before the nodes fork)

    plan = json.loads((directory / "plan.json").read_text())
    context = multiprocessing.get_context("fork")
    channels, processes = [], []
    for number, node in enumerate(plan["nodes"]):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_run_node, args=(directory, number, node, theirs)))
        processes[-1].start()
        theirs.close()
        channels.append(ours)
    address = _receive(directory, channels[0])
    for channel in channels[1:]:
        channel.send(address)
    for channel in channels:
        _receive(directory, channel)
    if len(channels) > 1:  # the nodes share this machine's cores
        _demote_rays_agents()
    ready = {"address": address, "nodes": [process.pid for process in processes]}
    (directory / "ready.tmp").write_text(json.dumps(ready))
    (directory / "ready.tmp").rename(directory / "ready.json")
    while _is_alive(directory) and multiprocessing.active_children():  # which also reaps nodes that have ended
        time.sleep(0.2)


def _end_descendants() -> None:
    for _ in range(20):  # a process may start another while it is being ended
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


def main() -> None:
    directory = Path(sys.argv[1])
    if sys.platform == "linux":  # orphans come to this process, so that it can end them too
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_EX)  # shows that the directory is in use
    try:
        _supervise(directory)
    except EOFError:  # a node has ended, and has said why
        pass
    except Exception:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    main()
