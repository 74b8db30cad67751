"""`input()` and `getpass()` on a host, which ask in the notebook."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable

from tpunb.guard.request_state import RequestState
from tpunb.output.records import Question
from tpunb.protocol.pausing import UserAnswer

_NOBODY = "A host has no keyboard. Ask for the value in a local cell, and send it with %tpu_push."


class _Conversation:
    """What one request has asked, and the answers that it has not used yet."""

    def __init__(self) -> None:
        self.asked: Counter[tuple[str, bool]] = Counter()
        self.answers: dict[Question, str | None] = {}


class Asking:
    """Every rank gets every answer. So one that comes to a question late finds its answer waiting."""

    def __init__(self, running: Callable[[], RequestState | None], send: Callable[[Question], None]) -> None:
        self._running, self._send = running, send
        self._conversations: weakref.WeakKeyDictionary[RequestState, _Conversation] = weakref.WeakKeyDictionary()
        self._arrival = threading.Event()

    def input(self, prompt: object = "") -> str:
        return self._ask(str(prompt), is_secret=False)

    def getpass(self, prompt: str = "Password: ", stream: object = None) -> str:
        return self._ask(prompt, is_secret=True)

    def deliver(self, state: RequestState | None, answer: UserAnswer) -> None:
        """Any thread may call this. `state` is that of the question's request, unless it has ended."""
        if state:
            self._conversations.setdefault(state, _Conversation()).answers[answer.question] = answer.text
            self._arrival.set()

    def _ask(self, prompt: str, is_secret: bool) -> str:
        state = self._running()
        if state is None or not state.is_attended or state.is_background:
            raise EOFError(_NOBODY)
        conversation = self._conversations.setdefault(state, _Conversation())
        question = Question(state.id, prompt, is_secret, conversation.asked[prompt, is_secret])
        conversation.asked[prompt, is_secret] += 1
        self._send(question)
        while question not in conversation.answers and state.is_attended:
            self._arrival.wait(1)
            self._arrival.clear()
        if (answer := conversation.answers.pop(question, None)) is None:
            raise EOFError(_NOBODY)
        return answer
