"""Protected variables: copying them to the agents, and bringing them back. Only rank 0 gives a result."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.ops.base import Op
from tpunb.protection.catalog import PROTECTED, SET_ASIDE, VARIABLES, Protected, Report
from tpunb.protection.variables import commands
from tpunb.protection.variables.protector import Change, Protector
from tpunb.protection.variables.watching import Watch
from tpunb.protection.workshop import workshop_of
from tpunb.training.exchanges import Peers, flush_together
from tpunb.training.saving import nan_report

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


def _meet(what: str = "protect()") -> Peers:
    flush_together(what)
    return Peers(what)


def _protector(host: OpContext) -> Protector:
    if Protector not in host.states:
        topics = host.topics
        host.states[Protector] = protector = Protector(host.runtime, lambda table: topics.publish(PROTECTED, table))
        host.states[Watch] = Watch(protector, _meet)
        host.runtime.watchers.append(host.states[Watch])
    return host.states[Protector]


class _Reporting(Op[Report | None]):
    changes_variables = False

    def run(self, host: OpContext) -> Report | None:
        report = self.report(host, _protector(host))
        return report if host.rank == 0 and report != Report() else None

    @abc.abstractmethod
    def report(self, host: OpContext, protector: Protector) -> Report: ...


@dataclass(frozen=True)
class Protect(_Reporting):
    """Makes the first copies. Its warning says why any variable is not protected."""

    names: tuple[str, ...]

    runs_user_code = False

    @property
    def text(self) -> str:
        return " ".join(self.names)

    def report(self, host: OpContext, protector: Protector) -> Report:
        return commands.protect(protector, self.names, host.request.id, _meet())


@dataclass(frozen=True)
class Unprotect(Op[None]):
    """Without names it drops all copies, also those of checkpoints."""

    names: tuple[str, ...]

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        commands.unprotect(_protector(host), self.names, _meet())
        if not self.names:
            workshop_of(host.runtime).drop_all_but(VARIABLES, SET_ASIDE)


@dataclass(frozen=True)
class CopyChanges(_Reporting):
    """The controller sends this after a request that has changed protected variables."""

    request_id: str
    title: str  # what the user calls that request
    is_uneven: bool  # it has failed on only some ranks
    overwritten: frozenset[str]  # the variables that it assigns without reading them

    def report(self, host: OpContext, protector: Protector) -> Report:
        change = Change(self.request_id.partition("/")[0], self.title)
        return host.states[Watch].copy_after(self.request_id, change, self.is_uneven, self.overwritten)


@dataclass(frozen=True)
class CopyDuringRun(_Reporting):
    """The controller sends this at intervals, and when a run has paused."""

    overlaps: bool  # the run goes on while the copy is sent

    def report(self, host: OpContext, protector: Protector) -> Report:
        return host.states[Watch].copy_during_run(self.overlaps)


@dataclass(frozen=True)
class TakeOverProtection(Op[None]):
    """The controller sends this to fresh workers."""

    table: dict[str, Protected]

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        commands.take_over(_protector(host), self.table, _meet())


@dataclass(frozen=True)
class RestoreVariables(_Reporting):
    """Brings the protected variables back into fresh workers."""

    is_retry: bool = False
    but: frozenset[str] = frozenset()

    def report(self, host: OpContext, protector: Protector) -> Report:
        return Report(commands.restore_all(protector, _meet(), self.is_retry, self.but))


@dataclass(frozen=True)
class Undo(_Reporting):
    """Its warning says why any variable is not restored."""

    names: tuple[str, ...]

    changes_variables = True

    @property
    def assigns(self) -> tuple[str, ...]:
        return self.names

    def report(self, host: OpContext, protector: Protector) -> Report:
        return commands.undo(protector, self.names, host.request.id, _meet("undo()"))


@dataclass(frozen=True)
class ExplainNans(Op[str | None]):
    """Runs while a run is paused at a metric that is not finite."""

    step: int

    changes_variables = False

    def run(self, host: OpContext) -> str | None:
        peers, protector = _meet("--stop-on-nan"), _protector(host)
        variables = {name: value for name, value in host.namespace.items() if name not in host.shell.user_ns_hidden}
        targets = commands.undo_targets(protector, protector.table.entries, host.request.id, peers)
        versions = protector.settle(peers).versions
        copies = {protector.table.entries[key].name: one for key, one in targets.items() if versions[key][0].has_nan}
        text = nan_report.describe(host.arrays, variables, copies, self.step, peers)
        return text if host.rank == 0 else None
