"""The messages that pause a request and resume it, and that answer its `input()`."""

from __future__ import annotations

from dataclasses import dataclass, field

from tpunb.output.records import Question
from tpunb.protocol.hosts import ForWorker
from tpunb.protocol.topics import Topic
from tpunb.transport.messages import Call

# From the notebook.


@dataclass(frozen=True)
class PauseRun(Call[str | None]):
    """Asks for a pause, and waits a moment for it. If the run is still going, it gives where the hosts are."""

    run_id: str


@dataclass(frozen=True)
class PausedWork:
    id: str  # of the run, or else of the request
    is_run: bool
    is_background: bool
    ranks: tuple[int, ...] | None
    cursor: int  # where its journal goes on


class FindPaused(Call[PausedWork | None]):
    pass


@dataclass(frozen=True)
class Resume(Call[None]):
    id: str  # of the run, or else of the request
    in_background: bool = False  # no cell will wait for the run from now on


@dataclass(frozen=True)
class UserAnswer:
    question: Question
    text: str | None = field(repr=False)  # None if nobody could answer; it may be a password


USER_ANSWERS = Topic[UserAnswer]("answers")


# To the workers.


@dataclass(frozen=True)
class WantBoundary(ForWorker):
    """Has a request look for a place where it can be held."""

    request_id: str
    is_pause: bool  # otherwise other requests are waiting, and only the end of a step will do


@dataclass(frozen=True)
class Unattended(ForWorker):
    """The notebook that started a request has gone, so nobody will answer its questions."""

    request_id: str


@dataclass(frozen=True)
class InBackground(ForWorker):
    """A run goes on without the cell that started it."""

    request_id: str
