"""Taking a profile on the hosts. One operation starts it, and another collects it when it is ready."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tpunb.arrays.summaries import ArrayPreview
from tpunb.model.errors import TpunbError
from tpunb.ops.base import Op, SideOp
from tpunb.ops.cells import RunCell
from tpunb.process.background import log_errors, start_thread
from tpunb.process.frames import never_interrupt
from tpunb.process.log import logger
from tpunb.profiling.capture import Capture, Taken
from tpunb.profiling.notes import StepNote

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext, WorkerParts

never_interrupt(__file__)
_SPARE_STEPS = 5  # which may compile, before a profile makes do with those that did


class Headway(NamedTuple):
    steps: int = 0  # that count so far
    is_tracing: bool = False
    is_ready: bool = True


class _Job:
    """One profile on one rank. For a profile of steps, it is the run's `StepWatcher`."""

    def __init__(self, host: WorkerParts, key: str, keeps_file: bool, steps: int = 0) -> None:
        self.key, self._keeps_file, self._wanted = key, keeps_file, steps
        self._runtime, self._profiler = host.runtime, host.backend.profiler
        self.headway = Headway(is_tracing=True, is_ready=False)
        self.result: Taken | Exception | None = None
        self._capture = Capture(self._profiler.start_tracer, host.info, host.runtime.hosts[host.rank], host.rank)
        self._compilations = self._capture.tracer.count_compilations()

    def after_step(self, step: int) -> None:
        if not self.headway.is_tracing:
            return
        notes, tracer = self._capture.notes, self._capture.tracer
        before, self._compilations = self._compilations, tracer.count_compilations()
        notes.steps.append(StepNote(step, time.time_ns(), self._compilations > before))
        self.headway = self.headway._replace(steps=sum(not one.has_compiled for one in notes.steps[1:]))
        if self.headway.steps < self._wanted and len(notes.steps) <= self._wanted + _SPARE_STEPS:
            tracer.begin_step(step + 1)
            return
        with self._runtime.holding():
            self.finish()

    def after_run(self, was_forced: bool) -> None:
        if self.headway.is_tracing and (was_forced or not self._capture.notes.steps):
            self.cancel(TpunbError("The run ended before it had made another step. Profile a run that has steps left."))
        elif self.headway.is_tracing:
            self.finish()

    def finish(self) -> None:
        """Stops when the devices have caught up. A failure to profile must not end a run, so it becomes the result."""
        try:
            self._profiler.wait_for_devices()
            self._capture.stop()
        except BaseException as error:
            self.cancel(error if isinstance(error, Exception) else TpunbError("The profile was interrupted."))
            if not isinstance(error, Exception):
                raise
        else:
            self.headway = self.headway._replace(is_tracing=False)
            start_thread("profile", self._summarise)

    def _summarise(self) -> None:
        try:
            self.result = self._capture.finish(self._keeps_file)
        except Exception as error:
            logger.exception("Can't read this host's trace.")
            self.result = error
        self.headway = self.headway._replace(is_ready=True)
        del self._capture  # which keeps executables alive

    def cancel(self, reason: Exception | None = None) -> None:
        if self.headway.is_tracing:
            self.result, self.headway = reason, Headway()
            with log_errors("stopping a tracer"):
                self._capture.stop()


class _Latest:
    """A worker has one tracer, so a new profile takes the place of the one before."""

    job: _Job | None = None

    def start(self, host: WorkerParts, key: str, keeps_file: bool, steps: int = 0) -> _Job:
        self.drop(host)
        host.backend.profiler.wait_for_devices()  # so that the trace has nothing of what came before
        self.job = _Job(host, key, keeps_file, steps)
        return self.job

    def find(self, key: str) -> _Job | None:
        return self.job if self.job and self.job.key == key else None

    def drop(self, host: WorkerParts) -> None:
        job, self.job = self.job, None
        if (recorder := host.runtime.recorder) and recorder.watcher is job:
            recorder.watcher = None
        if job:
            job.cancel()


@dataclass(frozen=True)
class ProfileCell(RunCell):
    key: str = ""
    keeps_file: bool = False

    def run(self, host: OpContext) -> list[ArrayPreview] | None:
        latest = host.state(_Latest)
        try:
            job = latest.start(host, self.key, self.keeps_file)
            previews = super().run(host)
            if host.backend.lazy:  # or the cell's last operations would never have run
                host.backend.lazy.flush()
            job.finish()
        except BaseException:
            latest.drop(host)
            raise
        return previews


@dataclass(frozen=True)
class ProfileSteps(Op[None]):
    """Runs between two steps of the live run, and traces those that follow."""

    key: str
    keeps_file: bool
    steps: int

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        if (recorder := host.runtime.recorder) is None:
            raise TpunbError(
                "The run has ended. Start another with --background, or profile a cell with %%tpu_profile."
            )
        recorder.watcher = host.state(_Latest).start(host, self.key, self.keeps_file, self.steps)


@dataclass(frozen=True)
class CheckProfile(SideOp[Headway]):
    key: str

    def run(self, host: WorkerParts) -> Headway:
        job = host.state(_Latest).find(self.key)
        return job.headway if job else Headway()


@dataclass(frozen=True)
class DropProfile(SideOp[None]):
    key: str

    def run(self, host: WorkerParts) -> None:
        if host.state(_Latest).find(self.key):
            host.state(_Latest).drop(host)


@dataclass(frozen=True)
class CollectProfile(Op[Taken]):
    key: str

    runs_user_code = False

    def run(self, host: OpContext) -> Taken:
        latest = host.state(_Latest)
        if (job := latest.find(self.key)) is None:
            raise TpunbError("The profile is gone: the worker has restarted, or another profile was begun. Try again.")
        latest.drop(host)
        if isinstance(job.result, Taken):
            return job.result
        if isinstance(job.result, TpunbError):
            raise job.result
        raise TpunbError(f"The profiler failed: {job.result!r}. %tpu_logs has the details.")
