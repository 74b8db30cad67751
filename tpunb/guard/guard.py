"""A rank's side of the guard: it votes on what it is about to do, and acts on the answer."""

from __future__ import annotations

import asyncio
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from tpunb.guard import origins
from tpunb.guard.channel import VoteChannel
from tpunb.guard.interrupts import Framework, Interrupts
from tpunb.guard.ledger import Entry, entry_for
from tpunb.guard.lookalikes import Lookalikes
from tpunb.guard.marks import Marker
from tpunb.guard.origins import Kind, Maker, Origin, combine, number_for
from tpunb.guard.positions import END, Lines, Position, lines_of, stack_of
from tpunb.guard.request_state import RequestState
from tpunb.guard.turns import Turns
from tpunb.guard.votes import (
    Alone,
    Answer,
    Boundary,
    Group,
    Launch,
    Offer,
    Pause,
    Program,
    Proposal,
    Safety,
    Stay,
    Verdict,
    Vote,
    Wait,
)
from tpunb.model.errors import DivergenceError, TpunbError
from tpunb.model.stacks import Site
from tpunb.process.frames import call_site, describe_line, never_interrupt

never_interrupt(__file__)

Held = dict[Group, dict[str, Origin]]  # the arrays in a value: by the ranks that hold them, and then by their paths


class Permit(NamedTuple):
    maker: Maker  # of the program's outputs
    is_alone: bool = False  # this rank is to compute them on its own devices, and launch nothing across hosts


class Guard:
    """Create it on the thread that runs requests. The backend calls it from every thread that launches a program."""

    def __init__(self, framework: Framework, channel: VoteChannel, world_size: int) -> None:
        self.interrupts = Interrupts(framework, self._may_stop, self.offer)
        self.hold: Callable[[RequestState, int], None] | None = None  # keeps a request in place; only a worker can
        self.waited = 0.0  # seconds spent waiting for other ranks
        self.launched: deque[Entry] | None = None  # what simulated chips were given, until a worker reports it
        self._framework = framework
        self._channel = channel
        self._turns = Turns()
        self._lookalikes = Lookalikes()
        self._is_alone = world_size == 1
        self._thread = threading.get_ident()
        self._between_requests = RequestState("")

    @property
    def state(self) -> RequestState | None:
        """The state of the running request, or None on any other thread than the request's own."""
        return self.interrupts.state if threading.get_ident() == self._thread else None

    @property
    def _setting(self) -> RequestState:
        """The request whose flags apply, on any thread."""
        return self.interrupts.state or self._between_requests

    # What the backend calls.

    def before_launch(self, program: Program, arguments: Sequence[Origin], caller: FrameType | None) -> Permit:
        """Returns once the program may be launched, or is to run alone. It raises if it must do neither."""
        own, state, site = self.state, self._setting, call_site()
        maker = Maker(Kind.COMPUTED, program.what, site, request_id=state.id)
        if own and own.bars_launches:
            raise TpunbError("Reading it would launch a program across hosts.")
        if own and not own.is_guarded:
            maker.is_provisional = True  # nothing is known of these outputs, so they pass for the other hosts'
            return Permit(maker)
        if own and own.asked_at is not None:
            self.interrupts.before_launch()
        if program.may_run_alone:
            # Another thread is at a different place on each host when a cell begins, so flags change only its votes.
            is_trusted = own is not None and own.trusts_replicas
            origins.inherit(maker, program.identity, arguments, is_trusted, on_other_thread=own is None)
            is_absent = own is not None and not own.runs_on(program.ranks)
            is_alone = is_absent or self._vote_on_launch(program, [], site, caller) is None
        else:
            maker.name = maker.first_name = self._vote_on_launch(program, arguments, site, caller) or 0
            maker.vote = own.latest_vote if own else 0  # on another thread, the name is the vote's
            is_alone = False
        if own:
            self.interrupts.launched_at = time.monotonic()
        return Permit(maker, is_alone)

    def record(self, program: Program) -> None:
        """The stand-in for a chip calls this for each program that it is really given."""
        if self.launched is not None:
            own = self.state
            request_id, is_guarded = (own.id, own.is_guarded) if own else ("", True)
            self.launched.append(
                entry_for(program.ranks, program.identity, program.what, call_site(), request_id, is_guarded)
            )

    def after_launch(self) -> None:
        self._turns.end()

    def name_built(self, what: str, holders: Group, digest: int | None, balance: int) -> Maker:
        """The maker of an array that this host has just built its part of.

        `what` gives the array's type. `digest` is given if each of its holders has the whole array.
        """
        own, site = self.state, call_site()
        maker = Maker(Kind.BUILT, what, site, 0, digest or 0, balance, request_id=self._setting.id)
        if digest is not None:  # its content says all there is to say
            return maker
        line = number_for((what, holders, site))
        if own and not (own.is_guarded and own.runs_on(holders)):  # other hosts may build their parts on other lines
            maker.is_provisional = True
        elif own is None or _is_in_event_loop():  # each host builds its arrays in another order
            maker.name, maker.is_provisional = line, True
        else:
            own.built[line] += 1
            maker.name = hash((own.number, line, own.built[line]))
        maker.first_name = maker.name
        return maker

    def before_sync(self, program: Program) -> None:
        """For a lazy framework. Its ranks may launch one graph from different lines, and its arrays have no origins."""
        if (state := self.state) and state.is_guarded:
            self._vote_on_launch(program, [], (), None)
            self.after_launch()

    def before_wait(self, what: str, group: Group = None) -> None:
        """Has the ranks agree before the request's own thread waits for them in a library's way."""
        if (state := self.state) and state.is_guarded:
            self.meet(group, what)

    def meet(self, group: Group, what: str) -> None:
        """Returns once all ranks of the group have come here."""
        if state := self.state:
            self.agree(state, Wait(group, (), what, steps_begun=state.steps_begun, preempted=state.is_preempted))
        else:
            self._agree_from_thread(Wait(group, (), what))

    def fail_later(self, error: BaseException) -> bool:
        """Has the running request raise `error` at its next vote or at its end. Returns whether there is a request."""
        if (state := self.interrupts.state) and state.deferred_error is None:
            state.deferred_error = error
        return state is not None

    # What tpunb's own code calls.

    def check(self, what: str, name: str, held: Held) -> None:
        """Raises unless the ranks hold the same arrays in the value `name`. `what` is about to join their shards."""
        if not self._setting.is_guarded:
            return
        for group, arrays in held.items():
            names = tuple(name + path for path in arrays)
            program = Program(group, number_for(names), what, argument_names=names)
            self._vote_on_launch(program, list(arrays.values()), call_site(), None)
            self.after_launch()

    def adopt(self, arrays: Sequence[Origin]) -> None:
        """Names new arrays after the latest vote. All ranks must have made them for that vote, in this order."""
        if state := self.state:
            origins.rename(arrays, state.latest_vote, are_new=True)

    def agree(self, state: RequestState, proposal: Proposal) -> Answer:
        """Returns once all ranks of the group have proposed the same. It raises if they haven't, or must stop."""
        state.raise_deferred_error()
        while (answer := self._exchange(state, proposal)).verdict in (Verdict.HOLD, Verdict.STOP):
            if answer.verdict is Verdict.HOLD:
                self._hold(state, answer)
            else:
                self.interrupts.deliver()
        if answer.verdict is Verdict.REFUSE:
            raise self._refusal(proposal)
        if answer.verdict is Verdict.GO:
            self._note_agreement(state, proposal.group, answer)
        if answer.interrupting:
            self.interrupts.ask(state)
            self.interrupts.watch_frames()
        return answer

    def offer(self, state: RequestState, is_breakpoint: bool = False, **place: Any) -> None:
        """Stays here for as long as the controller holds the ranks, if it wants to. `place` has fields of `Offer`."""
        pause_asked_at = state.pause_asked_at
        state.boundary_wanted, state.pause_asked_at = False, None
        position = state.position_at(self._lines())
        answer = self._exchange(
            state, Offer(position, state.steps_since_vote, is_breakpoint, state.keeps_pace, **place)
        )
        if answer.verdict is Verdict.ALONE:
            state.keeps_pace, state.goes_alone = False, True
        elif answer.verdict is Verdict.HOLD:
            self._hold(state, answer)
        elif answer.verdict is Verdict.STOP:
            self.interrupts.stop()
        elif answer.verdict is Verdict.LATER:
            state.boundary_wanted, state.pause_asked_at = True, state.pause_asked_at or pause_asked_at

    def next_to_serve(self, state: RequestState) -> Boundary:
        """Waits while the ranks are held. The result says whether to run another request, or to go on."""
        answer = self._exchange(state, Stay())
        if answer.boundary is None:
            self.interrupts.deliver()
        return answer.boundary or Boundary()

    def position_of(self, state: RequestState, error: BaseException) -> Position:
        """Where an error has ended the request. Ranks that were interrupted have stopped together, as at its end."""
        if isinstance(error, KeyboardInterrupt):
            return END
        lines = lines_of(traceback.walk_tb(error.__traceback__), self._framework.is_framework)
        return state.position_at(lines)._replace(has_come_round=False)  # in doubt, the others had better stop too

    # Voting.

    def _lines(self) -> Lines:
        return lines_of(stack_of(sys._getframe()), self._framework.is_framework)

    def _note_agreement(self, state: RequestState, group: Group, answer: Answer) -> None:
        state.latest_vote = hash((state.number, answer.serial))
        if group is None or group == state.ranks:
            state.may_skip_boundary, state.steps_since_vote = answer.may_skip_boundary, 0
            state.voted_at = self._lines()
            state.common_votes += 1
            state.preemptions += answer.preempted and not state.was_told_of_preemption
            state.was_told_of_preemption = answer.preempted

    def _hold(self, state: RequestState, answer: Answer) -> None:
        assert self.hold
        state.boundary_wanted, state.pause_asked_at, waited = False, None, self.waited
        state.at_next_line = None
        try:
            self.hold(state, answer.serial)
        finally:
            self.waited = waited

    def _vote_on_launch(
        self, program: Program, arguments: Sequence[Origin], site: Site, caller: FrameType | None
    ) -> int | None:
        """Waits for the other ranks, and then for this launch's turn. Returns the outputs' name, or None for alone."""
        own, state = self.state, self._setting
        launch = Launch(
            program.ranks,
            site,
            program.what,
            program.identity,
            combine(arguments, on_other_thread=own is None),
            state.trusts_replicas,
            self._alone(own) if program.may_run_alone else None,
            state.is_guarded,
            steps_begun=own.steps_begun if own else 0,
            preempted=state.is_preempted,
        )
        if own is None and state.is_guarded:
            self._refuse_if_ambiguous(launch, arguments)
        try:
            answer = self.agree(own, launch) if own else self._agree_from_thread(launch)
        except DivergenceError:
            self._keep_refused(program, arguments)
            raise
        if answer.verdict is Verdict.ALONE:
            return None
        if answer.replicas_differ and not state.warned_of_replicas:
            state.warned_of_replicas = True
            sys.stderr.write(_warning_of_replicas(launch))
        name = own.latest_vote if own else answer.serial
        if own and not origins.rename(arguments, name) and program.is_pure and not answer.replicas_differ:
            name = hash((program.identity, launch.inputs[:2]))  # so computing an array again gives the same array
        self._turns.take(answer.turn, caller)
        return name

    def _alone(self, own: RequestState | None) -> Alone:
        return Alone(own.position_at(self._lines()), sys.exception() is not None) if own else Alone(Position())

    def _refuse_if_ambiguous(self, launch: Launch, arguments: Sequence[Origin]) -> None:
        if self._lookalikes.has_twin(launch, arguments):
            error = TpunbError(
                f"Two threads gave {launch.what} arrays that were built on other threads than the cell's. The guard "
                "can't tell such arrays apart, so the hosts might mix them up. Build them on the cell's thread, or "
                "use one thread."
            )
            self.fail_later(error)  # the first of the two may have a wrong result already
            raise error

    def _keep_refused(self, program: Program, arguments: Sequence[Origin]) -> None:
        """Keeps what the error's message needs to say which argument differs."""
        state = self._setting
        if not state.refused_arguments:
            marker, names = Marker(state.trusts_replicas), dict(enumerate(program.argument_names))
            state.refused_origins = tuple(arguments)
            state.refused_arguments = tuple(
                marker.mark(names.get(place) or f"args[{place}]", program.ranks, origin)
                for place, origin in enumerate(arguments)
            )

    def _agree_from_thread(self, proposal: Proposal) -> Answer:
        answer = self._channel.exchange_from_thread(proposal)
        if answer.verdict is Verdict.REFUSE:
            raise self._refusal(proposal)
        return answer

    def _refusal(self, proposal: Proposal) -> DivergenceError:
        self._setting.refused = True
        return DivergenceError(f"The hosts did not agree on {proposal.what}, so none of them went on with it.")

    def _may_stop(self, state: RequestState, safety: Safety) -> bool:
        pause = Pause(state.position_at(self._lines()), safety, state.steps_since_vote)
        return self._is_alone or self._exchange(state, pause).verdict is Verdict.STOP

    def _exchange(self, state: RequestState, vote: Vote) -> Answer:
        ballot = self._channel.new_ballot(state.id, vote)
        was_interruptible, state.interruptible = state.interruptible, False
        start, state.voting_after = time.perf_counter(), state.common_votes
        try:
            return self._channel.exchange(ballot)
        except BaseException as error:  # usually from a signal handler of the user's, such as a timeout
            answer = self._channel.withdraw(ballot)
            if answer is None or answer.verdict is not Verdict.GO or not isinstance(vote, Proposal):
                raise
            # The other ranks have been told to go ahead, and would hang without this one.
            self.interrupts.raise_at_next_line(state, error)
            return answer
        finally:
            self.waited += time.perf_counter() - start
            state.interruptible, state.voting_after = was_interruptible, None


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _warning_of_replicas(launch: Launch) -> str:
    where = f" ({describe_line(*launch.site[-1])})" if launch.site else ""
    return (
        f"Warning: the hosts gave different values to {launch.what}{where}, where JAX takes them to be equal. "
        "--trust-replicas lets that pass, and this cell won't warn of it again.\n"
    )
