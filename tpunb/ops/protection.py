"""Protected variables: copying them to the agents, and bringing them back. Only rank 0 gives a result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.model.errors import TpunbError
from tpunb.ops.base import Op
from tpunb.protection.catalog import VARIABLES
from tpunb.protection.variables import Protector, Restored
from tpunb.protection.workshop import workshop_of
from tpunb.training.exchanges import Peers, flush_together
from tpunb.training.saving import nan_report

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext

_WHAT = "protect()"


def _protector(host: OpContext) -> Protector:
    flush_together(_WHAT)
    if Protector not in host.states:
        host.states[Protector] = Protector(host.runtime)
    return host.states[Protector]


@dataclass(frozen=True)
class Protect(Op[dict[str, str] | None]):
    """Makes the first copies. It gives the reason for each variable that could not be copied."""

    names: tuple[str, ...]

    runs_user_code = False

    def run(self, host: OpContext) -> dict[str, str] | None:
        problems = _protector(host).copy(self.names, Peers(_WHAT), host.request.id, is_asked_for=True)
        return problems if host.rank == 0 else None


@dataclass(frozen=True)
class CopyChanges(Op[dict[str, str] | None]):
    """The controller sends this after a request that may have changed variables, and at intervals during a run."""

    names: tuple[str, ...]
    maker: str  # the id of that request
    overlaps: bool = False
    after_assignment: bool = False
    after_uneven_failure: bool = False

    changes_variables = False

    def run(self, host: OpContext) -> dict[str, str] | None:
        flags = {name: getattr(self, name) for name in ("overlaps", "after_assignment", "after_uneven_failure")}
        problems = _protector(host).copy(self.names, Peers(_WHAT), self.maker, **flags)
        return problems if problems and host.rank == 0 else None


@dataclass(frozen=True)
class Unprotect(Op[None]):
    names: tuple[str, ...]
    drops_checkpoints: bool  # their copies in memory

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        _protector(host).forget(self.names, Peers(_WHAT))
        if self.drops_checkpoints:
            workshop_of(host.runtime).drop_all_but(VARIABLES)


@dataclass(frozen=True)
class RestoreVariables(Op[list[Restored] | None]):
    """Brings all protected variables back into fresh workers."""

    before_run: str | None = None  # the id of a run that is to be tried again

    changes_variables = False

    def run(self, host: OpContext) -> list[Restored] | None:
        restored = _protector(host).restore_all(Peers(_WHAT), self.before_run)
        return restored if host.rank == 0 else None


@dataclass(frozen=True)
class Undo(Op[list[Restored] | None]):
    names: tuple[str, ...]
    are_named: bool  # otherwise they are all that are protected, of which only those that changed last go back

    @property
    def assigns(self) -> tuple[str, ...]:
        return self.names

    def run(self, host: OpContext) -> list[Restored] | None:
        restored = _protector(host).undo(self.names, Peers("undo()"), host.request.id, self.are_named)
        if not restored:
            raise TpunbError("No protected variable has had another value, so there is nothing to undo.")
        return restored if host.rank == 0 else None


@dataclass(frozen=True)
class ExplainNans(Op[str | None]):
    """Runs while a run is paused at a metric that is not finite."""

    step: int
    protected: tuple[str, ...]

    changes_variables = False

    def run(self, host: OpContext) -> str | None:
        peers = Peers("--stop-on-nan")
        variables = {name: value for name, value in host.namespace.items() if name not in host.shell.user_ns_hidden}
        copies = _protector(host).undo_targets(self.protected, peers, host.request.id)
        with_nans = _protector(host).with_nans(peers)
        copies = {name: version for name, version in copies.items() if name in with_nans}
        text = nan_report.describe(host.arrays, variables, copies, self.step, peers)
        return text if host.rank == 0 else None
