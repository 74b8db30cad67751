"""One Ray node, with only the processes that tpunb and its users need. This file uses Ray's private `Node`."""

from __future__ import annotations

import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import ray._private.node
import ray._raylet
from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

from tpunb.cluster.addresses import route_to
from tpunb.model.hosts import join_address
from tpunb.model.options import GRACE_SECONDS
from tpunb.process import hooks
from tpunb.process.patches import Patches

_OBJECT_STORE_BYTES = 512 * 2**20  # on loopback, where many nodes share a machine
HEAD_WAIT_SECONDS = 3600
# A raylet always starts its two agents, and ends when one of them does. This one waits for the raylet's end.
_PLACEHOLDER_AGENT = 'sh -c "exec cat" ray-agent'
# Runs Ray's script so that it takes over a socket that is already listening, where it would bind one of its own.
_ON_OUR_SOCKET = """\
import os, runpy, socket, sys
listener, bind = socket.socket(fileno=int(sys.argv[1])), socket.socket.bind
def take_over(sock, address):
    if address[1:2] == listener.getsockname()[1:2]:
        os.dup2(listener.fileno(), sock.fileno(), inheritable=False)
    else:
        bind(sock, address)
socket.socket.bind = take_over
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class _LeanNode(Node):
    """A Ray node that starts without Ray's two agents, which take longer to start than everything else.

    The dashboard agent only serves the dashboard, which is off. The agent that builds runtime environments starts
    when something first asks for one, as Ray Train does.
    """

    def __init__(self, options: dict[str, Any], is_head: bool) -> None:
        ip = options["node_ip_address"]
        self._agent_socket = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
        parameters = RayParams(**options, runtime_env_agent_port=self._agent_socket.getsockname()[1])
        super().__init__(parameters, head=is_head, shutdown_at_exit=False)

    def start_api_server(self, **options: Any) -> None:
        """Starts nothing. Even with the dashboard off, Ray's API server would query cloud metadata servers."""

    def start_gcs_server(self) -> None:
        threading.Thread(target=self._fail_if_it_ends, args=("gcs_server",), daemon=True).start()
        hooks.RAY_NODE.require(lambda own: own.add(ray._private.node, "wait_for_persisted_port", _poll_for_port))
        super().start_gcs_server()

    def start_raylet(self, *args: Any, **options: Any) -> None:
        threading.Thread(target=self._fail_if_it_ends, args=("raylet",), daemon=True).start()
        # From Ray 2.54 a raylet waits for these files. The dashboard agent writes -1 for what it doesn't serve.
        if hasattr(ray._raylet, "persist_port"):
            for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                port_name = getattr(ray._raylet, f"{name}_PORT_NAME")
                ray._raylet.persist_port(self.get_session_dir_path(), self.node_id, port_name, -1)

        def start_without_agents(start_process: Any, command: list[str], *args: Any, **options: Any) -> Any:
            _replace_flag(command, "--dashboard_agent_command", _PLACEHOLDER_AGENT)
            agent_command = _replace_flag(command, "--runtime_env_agent_command", _PLACEHOLDER_AGENT)
            raylet = start_process(command, *args, **options)
            on_demand = shlex.split(agent_command), raylet.process.pid
            threading.Thread(target=self._run_agent_on_demand, args=on_demand, daemon=True).start()
            return raylet

        patches = Patches()
        hooks.RAY_NODE.require(lambda own: own.wrap(services, "start_ray_process", start_without_agents), patches)
        try:
            super().start_raylet(*args, **options)
        finally:
            patches.undo()

    def _run_agent_on_demand(self, command: list[str], raylet_pid: int) -> None:
        """Starts the agent for runtime environments when the first connection reaches its socket."""
        select.select([self._agent_socket], [], [])  # the caller stays in the socket's queue until the agent is up
        script = next(position for position, word in enumerate(command) if word.endswith(".py"))
        descriptor = self._agent_socket.fileno()
        agent = subprocess.Popen(
            [*command[:script], "-P", "-c", _ON_OUR_SOCKET, str(descriptor), *command[script:]],
            stdin=subprocess.PIPE,  # it ends when this closes
            env=os.environ | {"RAY_NODE_ID": self.node_id, "RAY_RAYLET_PID": str(raylet_pid)},
            pass_fds=[descriptor],
        )
        self._agent_socket.close()
        _fail(f"Ray's agent for runtime environments has ended, with status {agent.wait()}.")  # as a raylet would

    def _fail_if_it_ends(self, kind: str) -> None:
        """Ends the node when Ray's process of this kind ends. Ray itself would go on waiting for that process."""
        while True:
            started = self.all_processes.get(kind)
            if started and started[0].process.poll() is not None:
                break
            time.sleep(0.5)
        cause = self._last_error(kind) or "It logged no error."
        if not self.head:
            cause += " The cluster's head may be gone."
        _fail(f"Ray's {kind} has ended, with status {started[0].process.returncode}. {cause}")

    def _last_error(self, kind: str) -> str:
        """Returns the last line that Ray's process logged as an error (E) or as critical (C), ignoring its stack."""
        texts = (path.read_text(errors="replace") for path in Path(self.get_logs_dir_path()).glob(f"{kind}*"))
        lines = (line for text in texts for line in text.splitlines() if " logging.cc:" not in line)
        errors = sorted(line for line in lines if line.split()[2:3] in (["E"], ["C"]))
        return errors[-1].partition("] ")[2][:500] if errors else ""


def _poll_for_port(*place: str, timeout_ms: int) -> int:
    """Waits for the file that has a server's port. Ray's own wait holds the GIL, so no thread could see a crash."""
    while True:
        try:
            return ray._raylet.wait_for_persisted_port(*place, timeout_ms=0)
        except RuntimeError:
            time.sleep(0.02)


def _replace_flag(command: list[str], flag: str, value: str) -> str:
    """Changes `flag=...` in the command, and returns its old value."""
    position = next(position for position, word in enumerate(command) if word.startswith(f"{flag}="))
    old = command[position].partition("=")[2]
    command[position] = f"{flag}={value}"
    return old


def _fail(cause: str) -> NoReturn:
    """Ends the node from any thread. Whoever waits for the cluster shows the cause."""
    print(cause, file=sys.stderr, flush=True)
    os._exit(1)


def _wait_for_head(host: str, port: int) -> tuple[str, str]:
    """Waits until the head answers. Returns its address, and the IP address from which this machine reaches it.

    Hosts start in any order, and the name of a Kubernetes pod resolves only once that pod exists.
    """
    deadline = time.monotonic() + HEAD_WAIT_SECONDS
    while True:
        try:
            theirs, ours = route_to(host)
            socket.create_connection((theirs, port), 5).close()
            return join_address(theirs, port), ours
        except OSError as error:
            if time.monotonic() > deadline:
                _fail(f"The head at {host}:{port} did not answer within an hour ({error}).")
            time.sleep(0.5)


def _start(directory: Path, number: int, node: dict[str, Any], supervisor: Connection) -> Node:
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
        "worker_path": str(Path(__file__).with_name("ray_worker.py")),
        # Nodes that start together would otherwise pick the same names.
        "plasma_store_socket_name": str(directory / f"store{number}"),
        "raylet_socket_name": str(directory / f"raylet{number}"),
    }
    if is_head:
        options |= {"temp_dir": str(directory / "ray"), "ray_client_server_port": node.get("client_port")}
        options["gcs_server_port"] = node.get("port")
    elif "join" in node:
        options["gcs_address"], options["node_ip_address"] = _wait_for_head(*node["join"])
        options["temp_dir"] = str(directory / "ray")  # the head's path may belong to another user here
        (directory / "joining").touch()
    else:
        options["gcs_address"] = supervisor.recv()
    return _LeanNode(options, is_head)


def _drain(node: Node, seconds: float) -> None:
    """Tells Ray that this node is about to go, as `ray start` does. Its raylet ends once nothing uses it."""
    deadline_ms = int((time.time() + seconds) * 1000)
    reason = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
    try:
        node.get_gcs_client().drain_node(node.node_id, reason, "Its machine is shutting down.", deadline_ms)
    except Exception as error:  # the head may have gone first
        _fail(f"This node was told to shut down, and can't tell its head ({error}).")


def run_node(directory: Path, number: int, node: dict[str, Any], supervisor: Connection) -> None:
    """Runs one node, and sends the cluster's address to the supervisor once it is up.

    Each node has its own process, as Ray reads a node's labels from the environment.
    """
    parent = os.getppid()
    # A machine that shuts down signals every process, and a raylet would end its workers before they have saved.
    # It handles the signal even if its parent ignored it, but it inherits that the signal is blocked.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(node["env"])
    try:
        started = _start(directory, number, node, supervisor)
    except Exception as error:
        _fail(f"{type(error).__name__}: {error}")
    supervisor.send(started.gcs_address)
    is_draining = False
    while os.getppid() == parent:  # Ray's processes end with this one
        if not is_draining and signal.SIGTERM in signal.sigpending():
            is_draining = True
            _drain(started, node.get("grace", GRACE_SECONDS))
        time.sleep(0.2)
    shutil.rmtree(directory, ignore_errors=True)
