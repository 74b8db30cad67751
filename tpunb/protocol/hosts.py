"""The messages between the controller, the agents and the workers.

The controller talks only to agents, apart from votes. An agent passes a `ForWorker` message on to its worker.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass

from tpunb.backends.base import Joined
from tpunb.cluster.doctor.facts import HostFacts
from tpunb.guard.interrupts import Urgency
from tpunb.model.hosts import Address, ProcessConfig
from tpunb.model.stacks import Stack
from tpunb.model.status import DeviceUsage, HookFailure, HostUsage
from tpunb.output.records import Output
from tpunb.protocol.requests import Reply, Request
from tpunb.protocol.topics import Publication
from tpunb.protocol.torn import Assignment, Variable
from tpunb.transport.identity import Identity
from tpunb.transport.messages import Call
from tpunb.transport.serialization import Parcel

# It makes a worker write out its stacks. Scripts have their own uses for SIGUSR2, but macOS has nothing rarer.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)

# To the controller. `controller/host_api.py` handles these, and publications.


@dataclass(frozen=True)
class AgentHello:
    ticket: str  # the controller gave it to the agent, and knows from it which rank's agent this is
    blob_store: Address


@dataclass(frozen=True)
class VoterHello:
    """The first message on the socket that carries a worker's votes."""

    rank: int


@dataclass(frozen=True)
class Heartbeat:
    loading_seconds: float  # the CPU time so far of an install, or of a worker that is importing its framework


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    records: list[Output]


@dataclass(frozen=True)
class RequestDone:
    request_id: str
    records: list[Output]  # the last of its output
    reply: Reply


@dataclass(frozen=True)
class WorkerExited:
    cause: str
    output: str  # the last that it printed
    has_followed_a_peer: bool  # it has ended only because another did


# To an agent. `agent/agent.py` handles these.


@dataclass(frozen=True)
class InstallPackages(Call[str]):
    """Gives the path of an interpreter that has the packages."""

    python: str | None
    packages: tuple[str, ...]
    env: dict[str, str]


@dataclass(frozen=True)
class Greeting:
    """What a worker says of itself once it has imported its framework."""

    pid: int
    facts: HostFacts
    free_port: int  # for the framework's coordinator, in case this worker is the first
    simulated_host: int | None  # the number that a simulated slice gives its host


@dataclass(frozen=True)
class SpawnWorker(Call[Greeting]):
    """Ends the present worker, if there is one, and starts a fresh one."""

    backend: str
    python: str | None
    env: dict[str, str | None]  # None removes a variable
    peers: tuple[str, ...]  # the addresses of all hosts, which must not be reached through a proxy
    head_lines: int  # how many lines of a cell's output to pass on before leaving some out


class StopWorker(Call[None]):
    pass


class ReadUsage(Call[HostUsage]):
    pass


class ReadStack(Call[Stack]):
    """The agent asks the worker, and looks for itself if the worker can't answer."""


@dataclass(frozen=True)
class LogPart:
    data: bytes
    end: int  # the offset from which to read on


@dataclass(frozen=True)
class ReadLog(Call[LogPart]):
    """Reads what the rank's workers have printed, from `start` or else from the oldest byte that is kept."""

    start: int
    size: int


@dataclass(frozen=True)
class ReadLogTail(Call[bytes]):
    """Gives the last `count` lines that contain `text`. Very long lines are cut."""

    count: int
    text: bytes


class ReadHostLog(Call[str]):
    """Gives tpunb's own log of this host: that of its agents and of its workers."""


@dataclass(frozen=True)
class RunRequest:
    """Goes on to the worker's inbox."""

    request: Request


# To a worker. `worker/main.py` handles these, and RunRequest and ReadStack.


class ForWorker:
    """Marks a message that an agent passes on unchanged."""


class NodeIsLeaving:
    """Ray is draining a node of the slice, or its head. The agent passes this on, unless a SIGTERM came first."""


class Greet(Call[Greeting]):
    pass


@dataclass(frozen=True)
class JoinSlice(ForWorker, Call[Joined]):
    """Starts the framework's runtime. All workers get this at once."""

    config: ProcessConfig


@dataclass(frozen=True)
class TakePlace(ForWorker, Call[str | None]):
    """Ends a worker's start. It gives a warning if the guard is weaker than it should be."""

    packed_info: bytes  # the SliceInfo, pickled and compressed once for all ranks
    controller: Address
    identity: Identity


@dataclass(frozen=True)
class InterruptRequest(ForWorker):
    request_id: str
    urgency: Urgency


@dataclass(frozen=True)
class ReadVariables(ForWorker, Call[list[Variable]]):
    """Describes the variables that hold arrays across hosts, after a request has failed."""

    request_id: str
    code: str  # what the request ran


@dataclass(frozen=True)
class FindAssignments(ForWorker, Call[list[Assignment]]):
    """Looks through earlier cells for statements that would repair these variables."""

    names: tuple[str, ...]
    cells: tuple[str, ...]  # their file names, the newest first


@dataclass(frozen=True)
class RunSideOp(ForWorker, Call[Parcel]):
    """Runs a `SideOp` on a thread of its own, whatever the worker is doing."""

    body: Parcel


@dataclass(frozen=True)
class Deliver(ForWorker):
    publication: Publication


class ReadDeviceUsage(Call[DeviceUsage]):
    pass


class ReadFailedHooks(Call[tuple[HookFailure, ...]]):
    pass


@dataclass(frozen=True)
class WorkerSettings:
    """A worker's command line, as JSON. It may run another version of Python than its agent."""

    backend: str
    ip: str
    blob_port: int
    sync_directory: str
    pipe_mark: str
    # Descriptors that the worker inherits.
    agent_socket: int
    blob_door: int
    dump_file: int
