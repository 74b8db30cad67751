"""A request, which carries one operation to the workers, and how it ends."""

from __future__ import annotations

import enum
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tpunb.guard.ledger import Entry
from tpunb.guard.marks import Mark
from tpunb.guard.positions import END, Position
from tpunb.guard.reports import Clues
from tpunb.guard.votes import Divergence, Strictness
from tpunb.model.errors import TpunbError
from tpunb.model.stacks import DeadThread, Place
from tpunb.protocol.torn import TornVariable
from tpunb.transport.blobs import Payload

OWN_SESSION = "controller"  # of the requests that come from no notebook


class Replay(enum.Enum):
    """Whether the controller runs a request again whenever it has started fresh workers."""

    NEVER = enum.auto()
    AFTER_EARLIER = enum.auto()  # after the requests that it replays already
    INSTEAD_OF_EARLIER = enum.auto()


@dataclass(frozen=True)
class Earlier:
    """What a retry must know of the run's earlier attempts, to number its steps as they did."""

    next_step: int = 0  # of a first report outside `steps()`
    landmarks: dict[Hashable, Any] = field(default_factory=dict)  # see `Numbering`


@dataclass
class Request:
    """The envelope of an operation. The controller and the agents read the envelope, and only workers open `body`."""

    id: str
    session: str  # the session of the notebook that sent it
    name: str  # the operation's name, for messages
    body: Payload
    ranks: tuple[int, ...] | None = None  # None means all
    strictness: Strictness = Strictness.FULL
    source: str | None = None  # the code, if the operation runs a cell
    is_run: bool = False
    background: bool = False  # other requests may run between its steps
    is_attended: bool = False  # a user is there, who can answer `input()` or look at a breakpoint
    has_page: bool = False  # a front end is there that can show widgets
    replay: Replay = Replay.NEVER
    cell_number: int | None = None  # the number at the prompt of the notebook's cell, if it comes from one
    is_replay: bool = False  # it is a setup cell or a push that runs again after a restart
    assigns: tuple[str, ...] = ()  # the variables that it is known to assign
    is_setup: bool = False  # it is a setup cell, on its first run or in a replay
    expression: str = ""  # the one that it evaluates, if it runs no cell
    is_push: bool = False  # it is kept, so that a replay can send it again
    between_steps: bool = False  # it may run between the steps even of a run in the foreground
    earlier: Earlier | None = None  # if it is a run's retry
    label: str = ""  # such as "26" or "26.2"; the controller gives it, so that no two pieces of code share one

    @property
    def filename(self) -> str:
        """What tracebacks call the request's code."""
        return "<expression>" if self.source is None else f"<cell {self.label}>"

    @property
    def blob_owner(self) -> str:
        return blob_owner(self.session, self.id)


def new_id() -> str:
    """A random id, for a request, a run or a handle."""
    return os.urandom(8).hex()


def blob_owner(session: str, request_id: str) -> str:
    """The owner of a request's blobs. It begins with the session, so that all of a session's can be dropped at once."""
    return f"{session}/{request_id}"


class FailureKind(enum.Enum):
    ERROR = enum.auto()  # user code raised
    USAGE = enum.auto()  # tpunb couldn't do what was asked, and says why
    MISSING = enum.auto()  # an expression names a variable that the rank lacks
    REFUSED = enum.auto()  # the guard refused a launch
    INTERRUPTED = enum.auto()


@dataclass(frozen=True)
class Failure:
    """How a request went wrong on one rank."""

    kind: FailureKind
    headline: str
    traceback: str = ""
    places: tuple[Place, ...] = ()
    # Variables left holding a donated buffer, each with an expression for its latest value, if any.
    donated: tuple[tuple[str, str | None], ...] = ()
    # The user's own error, if the rank was stopped while it was handling one.
    earlier: Failure | None = None
    weights: str = ""  # a sentence on where the newest weights are, if no variable of the cells has them
    clues: Clues = Clues()  # if the guard has refused

    @property
    def was_stopped(self) -> bool:
        """Whether the rank was stopped from outside, and did not fail by itself."""
        return self.kind in (FailureKind.REFUSED, FailureKind.INTERRUPTED)


@dataclass(frozen=True)
class Reply:
    """How a request ended on one rank."""

    result: Payload | None = None  # None if the operation returned None, or failed
    failure: Failure | None = None
    dead_threads: tuple[DeadThread, ...] = ()  # since the last reply that carried them
    refused_arguments: tuple[Mark, ...] = ()  # of a launch that the guard refused
    exposed: tuple[Mark, ...] = ()  # the arrays whose values are in the result
    wants_copy: bool = False  # it has changed a protected variable
    position: Position = END  # where an error has ended it
    launched: tuple[Entry, ...] = ()  # in a simulation, what the rank has launched across hosts since its last reply


@dataclass(frozen=True)
class Outcome:
    """How a request ended on all of its ranks."""

    replies: dict[int, Reply] = field(default_factory=dict)
    divergence: Divergence | None = None
    error: TpunbError | None = None  # the request could not run to its end, as when a host was lost
    mixture: str | None = None  # why the ranks' results must not be joined
    torn: tuple[TornVariable, ...] = ()  # the variables that a failure has left different between the ranks
    warning: str = ""  # such as that a protected variable could not be copied afterwards
    note: str = ""  # such as how to undo what it has done

    @property
    def failures(self) -> dict[int, Failure]:
        return {rank: reply.failure for rank, reply in self.replies.items() if reply.failure}
