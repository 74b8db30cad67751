"""The runs of one connection."""

from __future__ import annotations

from tpunb.controller.runs.job_run import JobRun
from tpunb.controller.runs.pins import RunPins
from tpunb.controller.runs.run import ControlledRun
from tpunb.controller.runs.slice_run import Recover, SliceRun
from tpunb.controller.scheduling.scheduler import Scheduler
from tpunb.controller.topics import TopicHub
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import Address
from tpunb.process.background import spawn
from tpunb.protocol.runs import RUN_ENTRIES, RUN_NEWS, RunEntry, StartJob, StartRun
from tpunb.run_log.entries import Header
from tpunb.transport.identity import Identity

KEPT_RUNS = 16  # runs that no notebook has copied to their ends are kept too
NEWS_SECONDS = 0.5


class RunManager:
    """Starts runs, one at a time. It files what the hosts report, and tells the notebook when there is more to read."""

    def __init__(self, scheduler: Scheduler, topics: TopicHub, recover: Recover, pins: RunPins) -> None:
        self._scheduler, self._topics, self._recover, self._pins = scheduler, topics, recover, pins
        self._runs: dict[str, ControlledRun] = {}  # by id, the oldest first
        self._announced_at = 0.0
        topics.subscribe(RUN_ENTRIES, self._file)

    def find(self, run_id: str) -> ControlledRun | None:
        return self._runs.get(run_id)

    def __getitem__(self, run_id: str) -> ControlledRun:
        if run_id not in self._runs:
            raise TpunbError(f"The connection no longer has this run, as it keeps only the last {KEPT_RUNS}.")
        return self._runs[run_id]

    @property
    def headers(self) -> list[Header]:
        return [run.header for run in self._runs.values()]

    @property
    def going(self) -> ControlledRun | None:
        latest = next(reversed(self._runs.values()), None)
        return latest if latest and not latest.log.is_closed else None

    @property
    def job(self) -> JobRun:
        (run,) = self._runs.values()  # each job has a controller of its own
        assert isinstance(run, JobRun)
        return run

    def check_free(self) -> None:
        if paused := self._scheduler.paused:
            raise TpunbError(
                f"A new run can't start while {paused.title} is paused. Let it go on with %tpu_resume, or end "
                "it with %tpu_stop."
            )
        if going := self.going:
            raise TpunbError(f"The run {going.name} is still going. End it with %tpu_stop, or wait with %tpu_watch.")

    def start(self, message: StartRun) -> None:
        self.check_free()
        self._forget_old_runs()
        self._runs[message.header["id"]] = run = SliceRun(message.header, self._scheduler, self._recover, self._pins)
        run.log.append(message.first_lines)
        spawn(run.drive(message.request, message.retries))

    def start_job(self, message: StartJob, controller: Address, identity: Identity) -> None:
        self._runs[message.header["id"]] = run = JobRun(message.header)
        run.log.append(message.first_lines)
        spawn(run.drive(message.job, message.found, controller, identity))

    def _forget_old_runs(self) -> None:
        for run in self._runs.values():
            run.journal.drop_events()
        copied = [run_id for run_id, run in self._runs.items() if run.log.is_copied]
        for run_id in copied[:-KEPT_RUNS]:
            self._runs.pop(run_id).log.discard()

    def _file(self, entry: RunEntry) -> None:
        run = self.going
        if run and run.task and run.task.request.id == entry.request_id:  # and not from an abandoned attempt
            run.record(entry)

    def tick(self, now: float) -> None:
        if now - self._announced_at < NEWS_SECONDS:
            return
        self._announced_at = now
        for run_id, run in self._runs.items():
            if run.log.has_news:
                run.log.has_news = False
                self._topics.publish(RUN_NEWS, run_id)
