"""A run that Ray Train schedules. The controller only decides its votes and keeps its log."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from tpunb.cluster.reserve import visible_slices
from tpunb.cluster.slices import FoundSlice, choose_slices
from tpunb.controller.runs import ray_train
from tpunb.controller.runs.slice_run import RunLog, Spool
from tpunb.guard.decider import Answers, Decider
from tpunb.guard.votes import Boundary, Offer
from tpunb.model.errors import ConnectError, RemoteError
from tpunb.model.hosts import Address
from tpunb.protocol.outcomes import error_for
from tpunb.protocol.requests import Outcome, Reply
from tpunb.run_log.entries import Job
from tpunb.transport.link import encode
from tpunb.transport.peer import Peer, portable

_FREE_SECONDS = 5.0  # a slice that was just released takes a moment to show as free


async def find_slice(job: Job) -> FoundSlice:
    """Ray Train would wait for ever for a slice that isn't free."""
    deadline = time.monotonic() + (job.wanted.timeout or _FREE_SECONDS)
    while True:
        slices = await asyncio.to_thread(visible_slices)
        try:
            return choose_slices(slices, job.wanted)[0]
        except ConnectError:
            if [found.name for found in slices] == [job.own_slice]:
                raise ConnectError(
                    f"This notebook holds {job.own_slice}, the cluster's only slice, so the job would wait for ever. "
                    "Run %tpu_disconnect --release first, or train here with tpu.train."
                ) from None
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.3)


class _Attempt:
    def __init__(self, count: int, first_step: int) -> None:
        self.first_step = first_step
        self.agreement = Decider(range(count), count)
        self.voters: dict[int, Peer] = {}
        self.replies: dict[int, Reply] = {}

    def answer(self, answers: Answers) -> None:
        for ranks, answer in answers:
            for rank in ranks:
                self.voters[rank].write(encode(tuple(answer)))


class _WorkerListener:
    def __init__(self, run: JobRun, attempt: _Attempt, rank: int) -> None:
        self._run, self._attempt, self._rank = run, attempt, rank

    def on_record(self, _: Peer, entry: dict[str, Any]) -> None:
        self._run.write(entry)
        if entry["type"] == "metrics":
            self._run.next_step = max(self._run.next_step, entry["step"][-1] + 1)

    def on_offer(self, _: Peer, request_id: str, offer: tuple) -> None:
        agreement, run = self._attempt.agreement, self._run
        run.has_steps |= offer[0] == "step"
        agreement.at_boundary = lambda preempted: Boundary(preempted, end=run.stop_wanted or run.interrupted)
        self._attempt.answer(agreement.offer(self._rank, Offer(*offer), time.monotonic()))

    def on_done(self, _: Peer, reply: Reply) -> None:
        self._attempt.replies[self._rank] = reply
        self._attempt.answer(self._attempt.agreement.leave(self._rank, reply.failure is None, time.monotonic()))


class JobRun(RunLog):
    def __init__(self, header: dict[str, Any]) -> None:
        super().__init__(header, Spool())
        self._attempts: dict[str, _Attempt] = {}
        self.has_steps = False
        self.next_step = 0

    def stop(self, force: bool | None = None) -> None:
        super().stop(force)
        if not self.has_steps:  # there is no boundary to wait for; the job ends when the notebook lets go of it
            self.end(Outcome(), self.header["ranks"])

    def admit(self, peer: Peer, key: str, rank: int, count: int, is_voter: bool) -> int:
        """Returns the number for the attempt's first report outside `steps()`."""
        if key not in self._attempts:
            if self._attempts:
                cause = "Ray Train restarted the workers after a failure."
                self.write({"type": "attempt", "number": len(self._attempts), "time": time.time(), "cause": cause})
            self._attempts[key] = _Attempt(count, self.next_step)
        if is_voter:
            self._attempts[key].voters[rank] = peer
        peer.handler = _WorkerListener(self, self._attempts[key], rank)
        return self._attempts[key].first_step

    async def drive(self, job: Job, found: FoundSlice, controller: Address, secret: bytes) -> None:
        self.write({"type": "note", "text": f"Handed to Ray Train, for a {found.type.name}."})
        fitting = asyncio.ensure_future(asyncio.to_thread(ray_train.fit, job, found, controller, secret))
        while not (await asyncio.wait([fitting], timeout=0.25))[0]:
            for attempt in self._attempts.values():
                attempt.answer(attempt.agreement.break_cycles())
        try:
            result, failure = fitting.result()
            outcome = Outcome(error=self._explain(failure) if failure else None, value=result)
        except Exception as error:
            outcome = Outcome(error=portable(error))
        self.end(outcome, found.type.hosts)

    def _explain(self, failure: str) -> Any:
        """The workers' own account, if they gave one; Ray's has its frames and tpunb's."""
        if self._attempts:
            last = list(self._attempts.values())[-1]
            if error := error_for(Outcome(last.replies, last.agreement.divergence), False, len(last.agreement.ranks)):
                return error
        return RemoteError(f"Ray Train's job failed: {failure[-4000:]}")
