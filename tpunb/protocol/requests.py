"""Requests, the agreements that hosts reach while they run one, and how one ends."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from tpunb.guard.votes import Divergence
from tpunb.model.errors import TpunbError
from tpunb.model.stacks import DeadThread, Place


class GatewayStep(enum.Enum):
    """What a gateway is doing on its way to a controller."""

    LOADING = "loading Ray"
    JOINING = "joining the cluster"
    STARTING = "starting tpunb on the head node"


@dataclass
class Request:
    id: str
    op: str  # a key of `host.operations.OPERATIONS`
    args: dict[str, Any]
    ranks: tuple[int, ...] | None = None  # None is all
    guard: bool = True
    background: bool = False
    number: int = 0  # given by the controller; names the cell's file on every host

    @property
    def is_run(self) -> bool:
        return self.op == "train"

    @property
    def is_cell(self) -> bool:
        return "code" in self.args

    @property
    def filename(self) -> str:
        return f"<cell {self.number}>" if self.is_cell else "<expression>"


@dataclass(frozen=True)
class Failure:
    """How a request went wrong on one rank."""

    kind: str  # "error", "usage" or "missing" (tpunb's own complaints), "refused" or "interrupted"
    headline: str
    traceback: str = ""
    places: tuple[Place, ...] = ()
    # Variables left holding a donated buffer, each with an expression for its latest value, if any.
    donated: tuple[tuple[str, str | None], ...] = ()


@dataclass(frozen=True)
class Reply:
    value: Any = None
    failure: Failure | None = None
    dead_threads: tuple[DeadThread, ...] = ()  # since the last reply that carried them


@dataclass(frozen=True)
class Outcome:
    replies: dict[int, Reply] = field(default_factory=dict)
    divergence: Divergence | None = None
    error: TpunbError | None = None  # the request could not run to its end
    value: Any = None  # of work that the controller did itself
