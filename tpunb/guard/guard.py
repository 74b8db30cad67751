"""A rank's side of the guard: it votes on what it is about to do, and acts on the answer."""

from __future__ import annotations

import threading
import time

from tpunb.guard.channel import VoteChannel
from tpunb.guard.interrupts import Framework, Interrupts
from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Answer, Launch, Pause, Program, Proposal, Safety, Verdict, Vote
from tpunb.model.errors import DivergenceError
from tpunb.process.frames import call_site, never_interrupt

never_interrupt(__file__)


class Guard:
    """Create it on the thread that runs user code. Only that thread votes."""

    def __init__(self, framework: Framework, channel: VoteChannel, world_size: int) -> None:
        self.interrupts = Interrupts(framework, self._may_stop)
        self.waited = 0.0  # seconds spent waiting for other ranks
        self._channel = channel
        self._is_alone = world_size == 1
        self._thread = threading.get_ident()

    @property
    def state(self) -> RequestState | None:
        """The state of the running request, or None on any other thread than the request's own."""
        return self.interrupts.state if threading.get_ident() == self._thread else None

    def before_launch(self, program: Program) -> None:
        """A backend calls this just before it launches a program that spans hosts."""
        state = self.state
        if state is None or not state.is_guarded:
            return
        if state.asked_at is not None:
            self.interrupts.before_launch()
        self.agree(state, Launch(program.ranks, call_site(), program.what, program.identity))
        self.interrupts.launched_at = time.monotonic()

    def agree(self, state: RequestState, proposal: Proposal) -> Answer:
        """Returns once all ranks of the group have proposed the same. It raises if they haven't, or must stop."""
        state.raise_deferred_error()
        answer = self._exchange(state, proposal)
        if answer.verdict is Verdict.REFUSE:
            state.refused = True
            raise DivergenceError(f"The hosts did not all reach {proposal.what}, so none of them ran it.")
        if answer.verdict is Verdict.STOP:
            self.interrupts.stop()
        if answer.interrupting:
            self.interrupts.ask(state)
            self.interrupts.watch_frames()
        return answer

    def _may_stop(self, state: RequestState, safety: Safety) -> bool:
        return self._is_alone or self._exchange(state, Pause(state.statement, safety)).verdict is Verdict.STOP

    def _exchange(self, state: RequestState, vote: Vote) -> Answer:
        ballot = self._channel.new_ballot(state.id, vote)
        was_interruptible, state.interruptible = state.interruptible, False
        start = time.perf_counter()
        try:
            return self._channel.exchange(ballot)
        except BaseException as error:  # usually from a signal handler of the user's, such as a timeout
            answer = self._channel.withdraw(ballot)
            if answer is None or answer.verdict is not Verdict.GO or isinstance(vote, Pause):
                raise
            # The other ranks have been told to go ahead, and would hang without this one.
            self.interrupts.raise_at_next_line(state, error)
            return answer
        finally:
            self.waited += time.perf_counter() - start
            state.interruptible = was_interruptible
