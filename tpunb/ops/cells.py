"""Running a cell, and what goes with writing one: completing and describing its names, and debugging its error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpunb.arrays.summaries import ArrayPreview
from tpunb.ops.arrays.preview import preview
from tpunb.ops.base import Op, SideOp
from tpunb.process import introspection
from tpunb.runtime.debugger import PostMortem
from tpunb.training.stopped_frames import keeping_weights

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext, WorkerParts


@dataclass(frozen=True)
class RunCell(Op[list[ArrayPreview] | None]):
    """Runs a cell. If its last expression is an array that spans hosts, each rank gives its part of a summary."""

    code: str
    cell_number: int | None = None

    shows_earlier_output = True
    reports_dead_threads = True
    reaches_the_user = True

    @property
    def source(self) -> str:
        return self.code

    def run(self, host: OpContext) -> list[ArrayPreview] | None:
        previews = []

        def show_from_all_hosts(value: Any) -> bool:
            if found := preview(host.arrays, value):
                previews.append(found)
                host.expose(
                    [("the cell's value" if len(previews) == 1 else f"the cell's value {len(previews)}", value)]
                )
            return found is not None

        with keeping_weights(host.runtime):
            host.shell.run(self.code, host.request.filename, show_from_all_hosts)
        return previews or None


@dataclass(frozen=True)
class RunSetupCell(RunCell):
    """Runs a cell that a replay will run again."""

    is_setup = True


@dataclass(frozen=True)
class ReplayCell(RunSetupCell):
    """Runs a setup cell again."""

    is_replay = True


@dataclass(frozen=True)
class Completions:
    start: int  # where in the code the names begin
    names: list[str]
    kinds: list[str]  # of each name, such as "function"


@dataclass(frozen=True)
class Complete(SideOp[Completions]):
    """Lists the names that could continue `code`."""

    code: str

    def run(self, host: WorkerParts) -> Completions:
        start, names = host.shell.complete_code(self.code, len(self.code))
        before = self.code[:start].rpartition("\n")[2]
        return Completions(start, names, [introspection.kind_of(before + name, host.namespace) for name in names])


@dataclass(frozen=True)
class DescribeName(SideOp[dict[str, str]]):
    """Gives the sections of the help on a dotted name. There are none if the name is unknown."""

    name: str

    def run(self, host: WorkerParts) -> dict[str, str]:
        return introspection.describe(self.name, host.namespace)


@dataclass(frozen=True)
class DebugOutput:
    text: str
    is_finished: bool


@dataclass(frozen=True)
class Debug(Op[DebugOutput]):
    """Gives pdb one command. Without a command, it opens pdb on the rank's last exception."""

    command: str | None

    runs_user_code = False  # it looks at frames of the code as it was
    changes_variables = True

    def run(self, host: OpContext) -> DebugOutput:
        failures = host.runtime.failures
        remains = failures.remains
        if self.command is None or remains.debugger is None:
            remains.debugger = PostMortem(remains.error, host.runtime.hosts[host.rank])
        failures.bring_back(remains.debugger.variables_in(self.command or ""))
        output = DebugOutput(*remains.debugger.obey(self.command or ""))
        if output.is_finished:
            remains.debugger = None
        return output
