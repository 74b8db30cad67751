"""A worker's side of agreement: it offers what it is about to do, and waits for the answer."""

from __future__ import annotations

import threading
import time
from typing import Any

from tpunb.backends.protocol import Backend, Program
from tpunb.guard.interrupts import Interrupts
from tpunb.guard.request_state import RequestState
from tpunb.guard.votes import Answer, Offer, Safety
from tpunb.model.errors import DivergenceError
from tpunb.process.frames import call_site
from tpunb.transport.link import Link


class Guard:
    def __init__(self, backend: Backend, link: Link, world_size: int) -> None:
        self.interrupts = Interrupts(backend, self._may_stop)
        self.waited = 0.0  # seconds spent waiting for other ranks
        self._link = link
        self._alone = world_size == 1
        self._main_thread = threading.get_ident()

    @property
    def activation(self) -> RequestState | None:
        """The running request, if this is its own thread."""
        return self.interrupts.activation if threading.get_ident() == self._main_thread else None

    def before_launch(self, program: Program) -> None:
        activation = self.activation
        if activation is None or not activation.request.guard:
            return
        if activation.asked_at is not None:
            self.interrupts.before_launch()
        self.agree(activation, Offer("launch", program.ranks, program.identity, call_site(), program.what))
        self.interrupts.launched_at = time.monotonic()

    def agree(self, activation: RequestState, offer: Offer) -> Any:
        """Returns the round's payload once all have offered the same. Raises if they haven't."""
        answer = self._exchange(activation, offer)
        if answer.verdict == "refuse":
            activation.refused = True
            raise DivergenceError(f"The hosts did not all reach {offer.what}, so none of them ran it.")
        if answer.verdict == "stop":
            self.interrupts.stop()
        if answer.interrupting:
            self.interrupts.ask(activation)
            self.interrupts.watch_frames()
        return answer.payload

    def _may_stop(self, activation: RequestState, safety: Safety) -> bool:
        if self._alone:
            return True
        pause = Offer("pause", None, (activation.statement, -safety), (), "a place to stop")
        return self._exchange(activation, pause).verdict == "stop"

    def _exchange(self, activation: RequestState, offer: Offer) -> Answer:
        was_interruptible, activation.interruptible = activation.interruptible, False
        start = time.perf_counter()
        try:
            self._link.send((None, "offer", (activation.request.id, tuple(offer))))
            return Answer(*self._link.receive())
        finally:
            self.waited += time.perf_counter() - start
            activation.interruptible = was_interruptible
