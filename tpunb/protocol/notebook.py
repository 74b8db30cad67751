"""What a notebook asks of the controller. `controller/notebook_api.py` answers.

Every call can be repeated without harm, so a notebook whose network has dropped simply asks again.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from tpunb.cluster.doctor.facts import HostFacts
from tpunb.cluster.slices import FoundSlice
from tpunb.files.synced import SyncedPath
from tpunb.model.hosts import SliceInfo
from tpunb.model.options import ConnectOptions
from tpunb.model.stacks import Stack
from tpunb.model.status import HookFailure, HostStatus
from tpunb.protocol.requests import Outcome, Request
from tpunb.protocol.setup_cells import SetupCell
from tpunb.protocol.topics import Publication
from tpunb.transport.messages import Call

Result = TypeVar("Result")

# The lease.


@dataclass(frozen=True)
class Attach(Call[None]):
    """The first message on each of a notebook's sockets."""

    session: str
    holder: str  # describes the notebook to others that want the connection
    takeover: bool


class CheckLease(Call[None]):
    """Raises if another notebook has taken the connection over."""


@dataclass(frozen=True)
class Leave(Call[None]):
    release: bool  # whether the connection ends too


@dataclass(frozen=True)
class SetIdleLimit(Call[None]):
    seconds: float


# Journals.


@dataclass(frozen=True)
class Page:
    """The news in a journal."""

    cursor: int  # where the next read begins
    events: list[tuple[int | None, Any]]  # records, each with its rank; None stands for the controller
    outcome: Outcome | None  # once the work has ended


@dataclass(frozen=True)
class ReadJournal(Call[Page]):
    request_id: str
    cursor: int = 0
    wait: float = 0.03  # seconds to wait if there is no news


# The slice.


@dataclass(frozen=True)
class StartSlice(Call[Page]):
    """Begins to start the slice. Its progress goes into a journal under `request_id`, whose first page this gives."""

    request_id: str
    options: ConnectOptions | None  # None restarts it as it was


@dataclass(frozen=True)
class DescribeSlice(Call[SliceInfo | None]):
    """Gives None if the slice has no workers, or if they are still those of `known_start`."""

    known_start: str | None = None


class ReadOptions(Call[ConnectOptions | None]):
    """Gives None if the connection holds nothing, as when the notebook that made it died before it could start."""


class CheckHosts(Call[None]):
    """Raises if the slice can't take a request now, with the reason."""


@dataclass(frozen=True)
class Status:
    hosts: list[HostStatus]
    running: list[tuple[str, float]]  # the title of each running request, and its age in seconds
    failed_hooks: tuple[HookFailure, ...]  # the controller's own


class ReadStatus(Call[Status]):
    pass


class ReadStacks(Call[list[Stack]]):
    pass


class ReadControllerLog(Call[str]):
    pass


@dataclass(frozen=True)
class AskAgent(Call[Result]):
    """Passes a call on to one rank's agent. It doesn't wait for running work."""

    rank: int
    call: Call[Result]
    seconds: float = 10.0


# Requests.


@dataclass(frozen=True)
class Submit(Call[Page]):
    """Queues a request, and gives the first page of its journal."""

    request: Request


@dataclass(frozen=True)
class Post(Call[None]):
    """Queues a request without waiting for it."""

    request: Request
    keep_journal: bool  # False if nobody will read it


@dataclass(frozen=True)
class Interrupt(Call[str]):
    """Interrupts a request, a run or a start. When forced, it gives where the hosts are that have still not stopped."""

    request_id: str
    force: bool


@dataclass(frozen=True)
class Abandon(Call[None]):
    """Says that nobody will collect a request's blobs."""

    request_id: str


@dataclass(frozen=True)
class RememberSetupCell(Call[None]):
    cell: SetupCell


class ReadReplay(Call[list[SetupCell | Request | str]]):
    """Gives the steps of a replay: setup cells, pushes, and a note for each push that can't be sent again."""


class ReadCopies(Call[Any]):
    """Gives the `Catalog` of the copies in the hosts' memory, which is a class of a higher layer."""


@dataclass(frozen=True)
class SyncSettings:
    paths: tuple[SyncedPath, ...]  # the first to import from comes first
    limit: int  # in bytes
    is_on: bool = True


@dataclass(frozen=True)
class RememberSync(Call[None]):
    """The controller keeps the settings for the next notebook."""

    settings: SyncSettings


class ReadSync(Call[SyncSettings | None]):
    pass


@dataclass(frozen=True)
class FindGoingRun(Call[str | None]):
    """Gives the name of the run that is going, even if it is paused or is waiting to be retried."""


# Topics.


@dataclass(frozen=True)
class ReadTopics(Call[Page]):
    """Gives the publications that follow `cursor`."""

    cursor: int
    wait: float


@dataclass(frozen=True)
class SendToWorkers(Call[None]):
    publication: Publication
    ranks: tuple[int, ...] | None


# The cluster.


@dataclass(frozen=True)
class ListSlices(Call[list[FoundSlice]]):
    wait: float = 0  # seconds to wait until every slice has all its hosts


@dataclass(frozen=True)
class ExaminedSlice:
    found: FoundSlice
    hosts: dict[int, HostFacts]  # by worker id


@dataclass(frozen=True)
class ExamineSlices(Call[list[ExaminedSlice]]):
    python: str | None = None  # the interpreter to check, if it isn't that of the hosts' Ray nodes
