"""Ray nodes that tpunb runs on this machine: a private cluster, or one node of a cluster that spans machines."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import site
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import psutil

from tpunb.cluster.local import fork_server
from tpunb.model.errors import ConnectError
from tpunb.model.patience import Patience
from tpunb.process.entry_points import SUPERVISOR
from tpunb.process.machine.oom import RAY_MONITOR_VARIABLE

STOP_MARK = "stop"  # a file that tells the supervisor not to wait for saves
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
# Without this Ray looks up its outward address, and rewrites loopback addresses.
LOOPBACK_SETTINGS = _NO_REPORTS | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
if any(name.lower() in ("http_proxy", "https_proxy", "grpc_proxy") for name in os.environ):
    LOOPBACK_SETTINGS["no_grpc_proxy"] = "127.0.0.1,localhost"
_NODE_SETTINGS = {
    "RAY_enable_worker_prestart": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # the placeholder agents end when this pipe closes
    "RAY_worker_niceness": "0",  # at Ray's 15, a busy machine starves every actor
    RAY_MONITOR_VARIABLE: "0",
}
# Ray's own deadlines would end a slow start with a traceback. tpunb waits for as long as the start makes progress.
_LONGER_DEADLINES = {
    "RAY_gcs_server_port_wait_time_s": "3600",
    "RAY_raylet_start_wait_time_s": "3600",
    "RAY_worker_register_timeout_seconds": "300",  # also how long a worker that crashed on starting goes unnoticed
}


def _root() -> Path:
    """Returns the private directory that holds this user's clusters, and creates it if necessary."""
    # Not under TMPDIR, which may be long: the paths of Unix sockets are limited to about 100 bytes.
    root = Path(f"/tmp/tpunb-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise ConnectError(f"{root} is not a directory that only you can read. Remove it, and try again.")
    return root


def _sweep() -> None:
    """Removes the directories of clusters that ended without cleaning up, as when a container was killed."""
    for directory in _root().iterdir():
        # The lock is refused while a cluster is running, and another process may remove the directory first.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            if directory.is_dir() and time.time() - directory.stat().st_mtime > 60:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory)


def _launch_environment() -> dict[str, str]:
    """Returns the environment that this process was started with, and the current HOME and PATH.

    Other variables that a notebook has set since then reach no worker, just as on a real cluster.
    """
    kept = {name: os.environ[name] for name in ("HOME", "PATH") if name in os.environ}
    return psutil.Process().environ() | kept


class LocalCluster:
    """A handle for Ray nodes on this machine. A supervisor process owns them, and `directory` holds their state."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None

    @classmethod
    def start(
        cls,
        nodes: list[dict[str, Any]],
        worker_env: dict[str, str],
        name: str | None,
        preload: bool = False,
        separate_disks: bool = False,
    ) -> LocalCluster:
        """Begins to start `nodes`, the head first. The cluster ends with this process.

        With `preload`, the workers of the other nodes come from a fork server. With `separate_disks`, those of each
        node work in an empty directory, which ends with the cluster.
        """
        _sweep()
        cluster = cls(Path(tempfile.mkdtemp(prefix="", dir=_root())))
        cluster.hand_to(os.getpid())
        cluster._log = tempfile.TemporaryFile()  # noqa: SIM115
        if preload and sys.platform == "linux":  # elsewhere, system libraries don't survive a fork
            for node in nodes[1:]:
                node["worker_env"][fork_server.ADDRESS_VARIABLE] = str(cluster.directory / "forks")
        for number, node in enumerate(nodes[1:] if separate_disks else ()):
            disk = cluster.directory / "disks" / str(number)
            disk.mkdir(parents=True)
            node["worker_env"] |= {"TPUNB_WORKING_DIRECTORY": str(disk), "PWD": str(disk)}
        cluster._launch({"name": name, "nodes": nodes}, worker_env, secrets.token_hex(32))
        return cluster

    @classmethod
    def brought_up(cls) -> LocalCluster:
        """Returns the node of `tpunb up`, which may not be running.

        The node's directory is the same on all hosts, as Ray expects.
        """
        return cls(_root() / "up")

    def bring_up(self, node: dict[str, Any], worker_env: dict[str, str], token: str) -> None:
        """Begins to start a node that stays until it is stopped."""
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(mode=0o700)
        self._log = self.log_path.open("w+b")
        self._launch({"nodes": [node]}, worker_env, token)

    def _launch(self, plan: dict[str, Any], worker_env: dict[str, str], token: str) -> None:
        """Writes the token and the plan into the directory, and starts the supervisor."""
        self.token_path.write_text(token)
        # Should Ray's usage reporter ever start, this file keeps it from asking cloud metadata servers.
        (self.directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        private = {"HOME": str(self.directory), "PYTHONUSERBASE": site.getuserbase()}
        # With fork support, the process that Ray forks for a ray:// client often dies at once.
        private["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        restored = {key: os.environ.get(key) for key in private} | {"TPUNB_WORKING_DIRECTORY": os.getcwd()}
        for node in plan["nodes"]:
            node["env"]["TPUNB_WORKER_ENV"] = json.dumps(restored | worker_env | node.pop("worker_env", {}))
        (self.directory / "plan.json").write_text(json.dumps(plan))
        env = _LONGER_DEADLINES | self.driver_environment(_launch_environment()) | private | _NODE_SETTINGS
        self._process = subprocess.Popen(
            SUPERVISOR.command(str(self.directory)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=env,
            start_new_session=True,  # out of reach of the kernel's Ctrl-C
        )
        (self.directory / "supervisor").write_text(str(self._process.pid))

    @classmethod
    def running(cls) -> Iterator[LocalCluster]:
        """Yields this user's clusters on this machine that are up."""
        for ready in sorted(_root().glob("*/ready.json")):
            cluster = cls(ready.parent)
            if cluster.address:
                yield cluster

    def _read(self, name: str) -> dict[str, Any]:
        """Returns the contents of a JSON file in the directory, or an empty dict if it can't be read."""
        try:
            return json.loads((self.directory / name).read_text())
        except OSError:
            return {}

    def _supervisor(self) -> psutil.Process | None:
        """Returns the supervisor's process, or None if it is not running."""
        if self._process and self._process.poll() is not None:
            return None
        # The process may have ended, and the file with its id may be missing or still empty.
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            pid = self._process.pid if self._process else int((self.directory / "supervisor").read_text())
            process = psutil.Process(pid)
            if self._process or str(self.directory) in process.cmdline():  # another process may have reused the id
                return process
        return None

    @property
    def is_running(self) -> bool:
        return self._supervisor() is not None

    @property
    def token_path(self) -> Path:
        return self.directory / "token"

    @property
    def log_path(self) -> Path:
        return self.directory.with_suffix(".log")

    @property
    def address(self) -> str | None:
        """The cluster's address, or None if the cluster is not ready."""
        return self._read("ready.json").get("address") if self.is_running else None

    @property
    def first_node(self) -> dict[str, Any]:
        """The plan of the first node, or an empty dict if there is no plan."""
        return self._read("plan.json").get("nodes", [{}])[0]

    @property
    def node_pids(self) -> list[int]:
        return self._read("ready.json")["nodes"]

    @property
    def name(self) -> str | None:
        """The name of the connection that the cluster was started for."""
        return self._read("plan.json").get("name")

    def driver_environment(self, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        """Returns a copy of `base` in which the user's Ray settings are replaced by this cluster's."""
        is_private = self.first_node.get("ip", "127.0.0.1") == "127.0.0.1"
        dropped = "RAY_" if is_private else ("RAY_AUTH_", "RAY_ADDRESS")
        env = {key: value for key, value in base.items() if not key.startswith(dropped)}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self.token_path)}
        return env | (LOOPBACK_SETTINGS if is_private else _NO_REPORTS) | {"RAY_TMPDIR": str(self.directory)}

    def hand_to(self, pid: int) -> None:
        """Makes the process `pid` the cluster's owner. The cluster ends when its owner does."""
        (self.directory / "owner.tmp").write_text(json.dumps([pid, psutil.Process(pid).create_time()]))
        (self.directory / "owner.tmp").rename(self.directory / "owner")

    @property
    def progress(self) -> str:
        """A phrase that says how far the cluster's start has got."""
        return self._read("progress.json").get("text", "loading Ray")

    def wait(self, seconds: float, tell: Callable[[str], None] = lambda progress: None) -> str:
        """Waits until the cluster is up, and returns its address.

        `tell` is called with the progress. The wait fails if the progress stays the same for `seconds`.
        """
        assert self._process and self._log
        patience = Patience(seconds)
        while (address := self.address) is None:
            if self._process.poll() is not None:
                self._log.seek(0)
                lines = self._log.read().decode(errors="replace").strip().splitlines()
                cause = lines[-1][:700] if lines else f"Its process ended with status {self._process.returncode}."
                raise ConnectError(
                    f"Ray failed to start on this machine. {cause}\nCheck that there is free memory, and free space in "
                    "/tmp and /dev/shm, and that `import ray` works in this environment. Then connect again."
                )
            progress = self.progress
            tell(progress)
            if patience.has_run_out(progress):
                raise ConnectError(
                    f"Ray did not start on this machine: it made no progress for {seconds:g} s ({progress}). End other "
                    "heavy work or try a smaller type, or allow longer with --timeout SECONDS."
                )
            time.sleep(0.05)
        return address

    def give_notice(self) -> None:
        """Tells the nodes that the machine is shutting down. They end when nothing uses them, or after their grace."""
        if supervisor := self._supervisor():
            with contextlib.suppress(psutil.Error):  # the supervisor may have just ended
                supervisor.terminate()

    def stop(self) -> None:
        """Ends the nodes at once."""
        if self.is_running:
            with contextlib.suppress(FileNotFoundError):  # the supervisor is just ending
                (self.directory / STOP_MARK).touch()
            self.give_notice()
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline and self.directory.exists():
                if self._process and self._process.poll() is not None:
                    break
                time.sleep(0.02)
        if self._process and self._log:
            self._process.wait()
            self._log.close()
        shutil.rmtree(self.directory, ignore_errors=True)
