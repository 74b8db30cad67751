"""What all runs have in common, whoever schedules their processes."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any

from tpunb.controller.journal import Journal
from tpunb.controller.runs.log import RunLog
from tpunb.controller.scheduling.task import Task
from tpunb.process.log import logger
from tpunb.protocol.outcomes import error_for
from tpunb.protocol.requests import Outcome
from tpunb.protocol.runs import RunEntry
from tpunb.run_log.entries import Header


class ControlledRun:
    def __init__(self, header: Header) -> None:
        self.header, self.name = header, header["name"]
        self.log = RunLog()
        self.journal = Journal()  # for a notebook that waits for the run in the foreground
        self.task: Task | None = None  # the task of its present attempt; a job has none
        self.is_recovering = False  # it is restarting the slice, for a retry
        self.landmarks: dict[Hashable, Any] = {}
        self._stop_wanted = self._interrupted = False

    def record(self, entry: RunEntry) -> None:
        if entry.landmark:
            self.landmarks.update([entry.landmark])
        else:
            self.log.append(entry.line)

    @property
    def _must_end(self) -> bool:
        return self._stop_wanted or self._interrupted

    def stop(self) -> None:
        """Ends the loop at its next step. The code after the loop still runs."""
        self._stop_wanted = True

    def interrupt(self, force: bool) -> str:
        """Notes a Ctrl-C. Returns where the hosts are, if the run itself knows that they haven't stopped."""
        self._interrupted = True
        return ""

    def _begin_retry(self, number: int, cause: str) -> None:
        logger.info("Retrying the run %s. %s", self.name, cause)
        self.log.write({"type": "attempt", "number": number, "time": time.time(), "cause": cause})

    def _end(self, outcome: Outcome) -> None:
        was_only_stopped = not outcome.error and all(failure.was_stopped for failure in outcome.failures.values())
        if was_only_stopped and self._stop_wanted:
            outcome = Outcome()
        entry: dict[str, Any] = {
            "type": "end",
            "time": time.time(),
            "state": "stopped" if self._stop_wanted else "finished",
        }
        if error := error_for(outcome, self._interrupted, self.header["ranks"]):
            entry["state"] = "interrupted" if self._interrupted else "failed"
            entry |= {"error": type(error).__name__, "message": str(error)}
        logger.info("The run %s has ended: %s.", self.name, entry["state"])
        self.log.close(entry)
        self.journal.finish(outcome)
