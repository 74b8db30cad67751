"""Compiles plans in other processes, beside the notebook or beside a worker.

libtpu must never load beside a live runtime, and a plan's cell and its pretended devices change their process for good.
A compiler process touches no chip and no network.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from tpunb.model.errors import TpunbError
from tpunb.planning.records import CompilerNews, PlanJob
from tpunb.process.background import start_thread
from tpunb.process.entry_points import COMPILER
from tpunb.transport.link import Link
from tpunb.transport.messages import as_sendable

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
AT_ONCE = 3
_OUTPUT_CHARS = 20_000
_LIVE_RUNTIME_VARIABLES = ("TPU_", "MEGASCALE_", "JAX_COORDINATOR_")


class Compilers:
    """Runs a few jobs at a time. `tell` hears of each job's stages and of its end, on other threads.

    Jobs are known by their ids, and one that fails leaves the others alone.
    """

    def __init__(self, tell: Callable[[CompilerNews], None]) -> None:
        self._tell = tell
        self._turns = threading.Semaphore(AT_ONCE)
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._processes: dict[str, subprocess.Popen[bytes] | None] = {}  # by job; None until the job's turn

    def submit(self, *jobs: PlanJob) -> None:
        """Jobs that are submitted together share one process, and take turns in it. Cancelling one ends them all."""
        with self._lock:
            if jobs[0].id not in self._processes:
                self._processes |= dict.fromkeys(job.id for job in jobs)
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                self._threads.append(start_thread("compiler", self._see_through, list(jobs)))

    def cancel(self, job_ids: Iterable[str]) -> None:
        with self._lock:
            for job_id in job_ids:
                if process := self._processes.pop(job_id, None):
                    process.kill()

    def wait(self) -> None:
        """Returns once every job has ended or been cancelled, and its process and its directory are gone."""
        for thread in self._threads:
            thread.join()

    def _see_through(self, jobs: list[PlanJob]) -> None:
        """Takes each job off the list as it ends. After a crash, a new process gets those that are left."""
        while jobs:
            try:
                with self._turns, tempfile.TemporaryDirectory(prefix="tpunb-plan-") as directory:
                    last_news = self._compile(jobs, Path(directory))
            except Exception as error:
                last_news = CompilerNews(jobs[0].id, "failed", result=as_sendable(error))
            if last_news is None:
                return
            self._end(jobs, last_news)

    def _end(self, jobs: list[PlanJob], last_news: CompilerNews) -> None:
        with self._lock:
            is_wanted = jobs.pop(0).id in self._processes
            self._processes.pop(last_news.job_id, None)
        if is_wanted:
            self._tell(last_news)

    def _compile(self, jobs: list[PlanJob], directory: Path) -> CompilerNews | None:
        """Returns the news of the job with which the process ends, or None if the jobs were cancelled."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, self._lock:
                if any(job.id not in self._processes for job in jobs):
                    return None
                process = _start_process(theirs, directory)
                self._processes |= {job.id: process for job in jobs}
            try:
                news = self._follow(jobs, Link(ours), directory)
            finally:
                process.kill()
                status = process.wait()
        if news.result is not None:
            return _with_output(news, directory)
        killed = "was killed, probably for using too much memory"
        cause = killed if status == -signal.SIGKILL else f"ended with status {status}"
        log = _end_of(directory / "log", 1500)
        error = TpunbError(f"The compiler {cause} while {news.stage}. Its last output:\n{log}")
        return _with_output(CompilerNews(news.job_id, "failed", result=error), directory)

    def _follow(self, jobs: list[PlanJob], link: Link, directory: Path) -> CompilerNews:
        """Passes on all news but the last, which it returns. That has no result if the process has died."""
        news = CompilerNews(jobs[0].id, "starting")
        with contextlib.suppress(ConnectionError):  # the caller explains the process's end
            link.send(sys.path)
            link.send(jobs)
            while news.result is None or len(jobs) > 1:
                if news.result is None:
                    self._tell(news)
                else:
                    self._end(jobs, _with_output(news, directory))
                    news = CompilerNews(jobs[0].id, "starting")
                news = link.receive()
        return news


def _with_output(news: CompilerNews, directory: Path) -> CompilerNews:
    return dataclasses.replace(news, output=_end_of(directory / news.job_id, _OUTPUT_CHARS))


def _end_of(path: Path, characters: int) -> str:
    return path.read_text("utf-8", "replace")[-characters:] if path.exists() else ""


def _start_process(sock: socket.socket, directory: Path) -> subprocess.Popen[bytes]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_LIVE_RUNTIME_VARIABLES)}
    env |= OFFLINE | dict.fromkeys(("TPU_LOG_DIR", "TMPDIR"), str(directory))  # so that a kill leaves no files
    with (directory / "log").open("wb") as log:
        return subprocess.Popen(
            COMPILER.command(str(sock.fileno()), str(directory)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=env,
            pass_fds=[sock.fileno()],
            start_new_session=True,
        )
