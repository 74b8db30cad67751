"""Ray clusters that tpunb runs on this machine, each private to its directory and its token."""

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
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from tpunb.records.errors import ConnectError
from tpunb.wire.processes import module_command

# Without these Ray looks up its outward address, reports usage, and rewrites loopback addresses.
LOOPBACK_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
if any(name.lower() in ("http_proxy", "https_proxy", "grpc_proxy") for name in os.environ):
    LOOPBACK_SETTINGS["no_grpc_proxy"] = "127.0.0.1,localhost"


def _root() -> Path:
    # Not under TMPDIR, which may be long: the paths of Unix sockets are limited to about 100 bytes.
    root = Path(f"/tmp/tpunb-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise ConnectError(f"{root} is not a directory that only you can read. Remove it, and try again.")
    return root


def _sweep() -> None:
    """Removes the directories of clusters that had no chance to, as when a container was killed."""
    for directory in _root().iterdir():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            if time.time() - directory.stat().st_mtime > 60:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory)


class LocalCluster:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None

    @classmethod
    def start(cls, nodes: list[dict[str, Any]], worker_env: dict[str, str], name: str | None) -> LocalCluster:
        """Begins to start `nodes`, the head first. The cluster ends with this process."""
        _sweep()
        cluster = cls(directory := Path(tempfile.mkdtemp(prefix="", dir=_root())))
        cluster.hand_to(os.getpid())
        cluster.token_path.write_text(secrets.token_hex(32))
        # Should Ray's usage reporter ever start, this file keeps it from asking cloud metadata servers.
        (directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        private = {"HOME": str(directory), "PYTHONUSERBASE": site.getuserbase()}
        restored = {key: os.environ.get(key) for key in private} | {"TPUNB_WORKING_DIRECTORY": os.getcwd()}
        for node in nodes:
            node["env"]["TPUNB_WORKER_ENV"] = json.dumps(restored | worker_env | node.pop("worker_env", {}))
        (directory / "plan.json").write_text(json.dumps({"name": name, "nodes": nodes}))
        env = cluster.driver_environment() | private
        env |= {"RAY_enable_worker_prestart": "0", "RAY_enable_metrics_collection": "0"}
        cluster._log = tempfile.TemporaryFile()  # noqa: SIM115
        cluster._process = subprocess.Popen(
            module_command("tpunb.cluster.supervisor", str(directory)),
            stdin=subprocess.DEVNULL,
            stdout=cluster._log,
            stderr=cluster._log,
            env=env,
            start_new_session=True,  # out of reach of the kernel's Ctrl-C
        )
        return cluster

    @classmethod
    def running(cls) -> Iterator[LocalCluster]:
        for ready in sorted(_root().glob("*/ready.json")):
            if (cluster := cls(ready.parent))._supervisor():
                yield cluster

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.directory / name).read_text())
        except OSError:
            return {}

    def _supervisor(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error, KeyError):
            process = psutil.Process(self._process.pid if self._process else self._read("ready.json")["supervisor"])
            if self._process or str(self.directory) in process.cmdline():
                return process
        return None

    @property
    def token_path(self) -> Path:
        return self.directory / "token"

    @property
    def address(self) -> str | None:
        """None until it is ready."""
        return self._read("ready.json").get("address")

    @property
    def node_pids(self) -> list[int]:
        return self._read("ready.json")["nodes"]

    @property
    def name(self) -> str | None:
        """Of the connection that it was started for."""
        return self._read("plan.json").get("name")

    def driver_environment(self) -> dict[str, str]:
        """This process's environment, with the user's Ray settings replaced by this cluster's."""
        env = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self.token_path)}
        return env | LOOPBACK_SETTINGS | {"RAY_TMPDIR": str(self.directory)}

    def hand_to(self, pid: int) -> None:
        """Makes the cluster end with that process."""
        (self.directory / "owner.tmp").write_text(json.dumps([pid, psutil.Process(pid).create_time()]))
        (self.directory / "owner.tmp").rename(self.directory / "owner")

    def wait(self, seconds: float) -> str:
        assert self._process and self._log
        deadline = time.monotonic() + seconds
        while (address := self.address) is None:
            if self._process.poll() is not None:
                self._log.seek(0)
                log = self._log.read().decode(errors="replace")[-2000:]
                raise ConnectError(f"Ray failed to start on this machine. Its last output:\n{log}")
            if time.monotonic() > deadline:
                raise ConnectError(
                    f"Ray did not start on this machine within {seconds:g} s. Try a smaller type, "
                    "or allow longer with --timeout SECONDS."
                )
            time.sleep(0.02)
        return address

    def stop(self) -> None:
        if (self._process is None or self._process.poll() is None) and (supervisor := self._supervisor()):
            with contextlib.suppress(psutil.Error):
                supervisor.terminate()
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline and self.directory.exists():
                if self._process and self._process.poll() is not None:
                    break
                time.sleep(0.02)
        if self._process and self._log:
            self._process.wait()
            self._log.close()
        shutil.rmtree(self.directory, ignore_errors=True)
