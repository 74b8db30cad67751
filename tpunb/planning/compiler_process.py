"""A process that compiles a plan, beside the notebook or beside a worker. It touches no chip and no network."""

from __future__ import annotations

import importlib.util
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpunb.model.errors import TpunbError
from tpunb.planning.records import PlanJob
from tpunb.process.starting import module_command

OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",  # any will do; without these, libtpu asks the metadata server
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # so that it neither needs nor takes the lock of a live runtime
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}
_OUTPUT_BYTES = 20_000


def libtpu_exists_here() -> bool:
    """Whether libtpu is built for this kind of machine."""
    return sys.platform == "linux" and platform.machine() == "x86_64"


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


@dataclass(frozen=True)
class News:
    stage: str
    output: str = ""  # once it has ended
    result: Any = None  # a Plan, or a TpunbError


class Scratch:
    def __init__(self, job: PlanJob) -> None:
        if not has_libtpu():
            raise TpunbError(
                f"Planning needs the TPU compiler, and {sys.executable} on the host has no libtpu. "
                "Run `tpunb install-libtpu` there. It exists for Linux on x86-64 only."
            )
        self._directory = tempfile.TemporaryDirectory(prefix="tpunb-plan-")
        self._path = Path(self._directory.name)
        (self._path / "job").write_bytes(pickle.dumps((sys.path, job)))
        (self._path / "stage").write_text("starting")
        own = ("TPU_", "MEGASCALE_", "JAX_COORDINATOR_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(own)} | OFFLINE
        env["TPU_LOG_DIR"] = str(self._path)  # or libtpu leaves its logs in /tmp
        with (self._path / "log").open("wb") as log:
            command = module_command("tpunb.planning.compiler_main", str(self._path))
            # It ends when its standard input does, so also when this process is killed.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, start_new_session=True
            )

    def _read(self, name: str) -> str:
        path = self._path / name
        return path.read_bytes()[-_OUTPUT_BYTES:].decode(errors="replace") if path.exists() else ""

    def news(self) -> News:
        if (status := self._process.poll()) is None:
            return News(self._read("stage"))
        if (self._path / "result").exists():
            return News("done", self._read("output"), pickle.loads((self._path / "result").read_bytes()))
        cause = "was killed, probably for using too much memory" if status == -9 else f"ended with status {status}"
        message = f"The compiler {cause} while {self._read('stage')}. Its last output:\n{self._read('log')[-1500:]}"
        return News("failed", self._read("output"), TpunbError(message))

    def close(self) -> None:
        with self._process:
            self._process.kill()
        self._directory.cleanup()
