"""A run that Ray Train schedules. The controller only decides its votes and keeps its log."""

from __future__ import annotations

import asyncio
import time

from tpunb.cluster.reserve import visible_slices
from tpunb.cluster.slices import FoundSlice, choose_slices
from tpunb.controller.runs import ray_train
from tpunb.controller.runs.run import ControlledRun
from tpunb.guard.deciding.matcher import Matcher, ThreadVote
from tpunb.guard.deciding.star import Poll, Voter
from tpunb.guard.votes import Boundary
from tpunb.model.errors import ConnectError, RemoteError, TpunbError
from tpunb.model.hosts import Address
from tpunb.model.options import ConnectOptions
from tpunb.protocol.outcomes import error_for
from tpunb.protocol.requests import Earlier, Outcome, Reply
from tpunb.protocol.runs import Job, JobWorkerDone, JobWorkerHello, RunEntry
from tpunb.run_log.entries import Header
from tpunb.transport.identity import Identity
from tpunb.transport.messages import as_sendable, handles
from tpunb.transport.peer import Peer

_FREE_SECONDS = 5.0  # a slice that was just released takes a moment to show as free
# How long a thread waits for a worker that is itself waiting for something else. A job's stacks can't be read.
_THREAD_SECONDS = 300.0


async def find_slice(options: ConnectOptions, own_slice: str | None) -> FoundSlice:
    """A free slice for the job. Ray Train itself would wait for ever if there is none."""
    deadline = time.monotonic() + (options.timeout or _FREE_SECONDS)
    while True:
        slices = await asyncio.to_thread(visible_slices)
        try:
            return choose_slices(slices, options)[0]
        except ConnectError:
            if [found.name for found in slices] == [own_slice]:
                raise ConnectError(
                    f"This notebook holds {own_slice}, the cluster's only slice, so the job would wait for ever. "
                    "Run %tpu_disconnect --release first, or train here with tpu.train."
                ) from None
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.3)


class _Attempt:
    """One set of Ray Train's workers."""

    def __init__(self, count: int, earlier: Earlier) -> None:
        self.earlier = earlier
        self.voters = [Voter(rank, lambda _: self.poll, self._match) for rank in range(count)]
        self.poll: Poll = Poll(range(count), count, self.voters.__getitem__)
        self.replies: dict[int, Reply] = {}
        self._matcher = Matcher(count)

    def _match(self, vote: ThreadVote) -> None:
        if divergence := self._matcher.vote(vote):
            self.poll.refuse_for_threads(divergence)

    def refuse_hopeless_waits(self, now: float) -> None:
        self.poll.end_hopeless_rounds()
        self._matcher.let_run_alone(now)
        waiting = self._matcher.waiting.keys() | self.poll.decider.blocked
        absent = self.replies.keys() | (self._matcher.awaited(now - _THREAD_SECONDS) & waiting)
        if divergence := self._matcher.refuse(absent, since=0):
            self.poll.refuse_for_threads(divergence)


class _JobWorkerApi:
    """Handles what one worker sends, apart from its votes."""

    def __init__(self, run: JobRun, attempt: _Attempt, rank: int) -> None:
        self._run, self._attempt, self._rank = run, attempt, rank

    @handles(RunEntry)
    def record(self, entry: RunEntry) -> None:
        self._run.record(entry)
        if entry.last_step is not None:
            self._run.next_step = max(self._run.next_step, entry.last_step + 1)

    @handles(JobWorkerDone)
    def done(self, message: JobWorkerDone) -> None:
        self._attempt.replies[self._rank] = message.reply
        self._attempt.poll.leave(self._rank, message.reply.failure is None, message.reply.position)


class JobRun(ControlledRun):
    def __init__(self, header: Header) -> None:
        super().__init__(header)
        self.next_step = 0  # the step after the last one that was reported
        self.result: bytes | None = None
        self._attempts: dict[str, _Attempt] = {}

    def stop(self) -> None:
        super().stop()
        self._end_at_next_step()

    def interrupt(self, force: bool) -> str:
        super().interrupt(force)
        self._end_at_next_step()
        return "  all hosts: Ray Train's workers are being ended" if force else ""

    def _end_at_next_step(self) -> None:
        deciders = [attempt.poll.decider for attempt in self._attempts.values()]
        for decider in deciders:
            decider.set_next_boundary(Boundary(end=True))
        if not any(decider.has_seen_steps for decider in deciders):
            self._end(Outcome())  # there may never be a boundary; the job ends when the notebook lets go of it

    def admit(self, peer: Peer, hello: JobWorkerHello) -> Earlier:
        if hello.attempt not in self._attempts:
            if self._attempts:
                self._begin_retry(len(self._attempts), "Ray Train restarted the workers after a failure.")
            self._attempts[hello.attempt] = _Attempt(hello.count, Earlier(self.next_step, dict(self.landmarks)))
            self._attempts[hello.attempt].poll.decider.set_next_boundary(Boundary(end=self._must_end))
        attempt = self._attempts[hello.attempt]
        if hello.is_for_votes:
            attempt.voters[hello.rank].connect(peer)
        else:
            peer.handler = _JobWorkerApi(self, attempt, hello.rank)
        return attempt.earlier

    async def drive(self, job: Job, found: FoundSlice, controller: Address, identity: Identity) -> None:
        """Sees the job through to its end."""
        self.log.write({"type": "note", "text": f"Handed to Ray Train, for a {found.type.name}."})
        fitting = asyncio.ensure_future(asyncio.to_thread(ray_train.fit, job, found, controller, identity))
        try:
            while not fitting.done():
                await asyncio.wait([fitting], timeout=0.25)
                for attempt in self._attempts.values():
                    attempt.refuse_hopeless_waits(time.monotonic())
            self.result, outcome = fitting.result(), Outcome()
        except ray_train.JobFailed as failure:
            outcome = Outcome(error=self._explain(str(failure)))
        except Exception as error:
            outcome = Outcome(error=as_sendable(error))
        self._end(outcome)

    def _explain(self, rays_account: str) -> TpunbError:
        """The workers' own account of a failure, if they gave one. Ray's is full of its own frames and tpunb's."""
        if self._attempts:
            last = list(self._attempts.values())[-1]
            error = error_for(Outcome(last.replies, last.poll.decider.divergence), False, len(last.voters))
            if isinstance(error, TpunbError):
                return error
        return RemoteError(f"Ray Train's job failed: {rays_account[-4000:]}")
