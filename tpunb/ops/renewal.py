"""Deciding whether a script starts in new workers, and getting the old ones ready for that."""

from __future__ import annotations

import gc
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from tpunb.model.units import list_some
from tpunb.ops.base import Op
from tpunb.protection.pinning.replayed import ReplayedVariables
from tpunb.protection.variables.protector import Protector
from tpunb.runtime import held_values
from tpunb.runtime.frame_variables import is_plain_name
from tpunb.training.exchanges import Peers, flush_together

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class PrepareRenewal(Op[tuple[str, ...] | None]):
    """Gives what new workers will drop, or None if the script is to run in these."""

    target: str  # the script
    is_forced: bool
    unkept: frozenset[str]  # the variables of pushes that a replay can't send again

    runs_user_code = False

    def run(self, host: OpContext) -> tuple[str, ...] | None:
        from tpunb.scripts.running import Scripts  # here, as only workers need it

        scripts, peers = host.states[Scripts], Peers("run_script()")
        if True not in peers.tally(scripts.has_run or self.is_forced):
            return None
        flush_together("run_script()")
        host.runtime.failures.forget()  # as any run does
        own = [f"`{name}`" for name in self._own_variables(host, scripts.leftovers.names())]
        own += [*scripts.changes.titles(), *["the values of handles"] * bool(held_values.table.values())]
        losses = list(dict.fromkeys(loss for theirs in peers.all_gather(own) for loss in theirs))
        if losses and not self.is_forced:
            scripts.reason_to_stay = f"new ones would drop what the cells hold: {list_some(losses)}"
            return None
        scripts.reason_to_stay, dropped = scripts.leftovers.shelve(self.target, self.is_forced, peers)
        if scripts.reason_to_stay:
            return None
        gc.collect()  # so that what the scripts have left is finalized, as at an exit
        return (*losses, *(f"`{name}`" for name in dropped))

    def _own_variables(self, host: OpContext, of_scripts: set[str]) -> list[str]:
        """Those that no replay, no copy and no script accounts for."""
        replayed, protector = host.states[ReplayedVariables], host.states.get(Protector)
        own = []
        for name, value in host.namespace.items():
            if not is_plain_name(name) or isinstance(value, ModuleType) or _is_the_shells(host, name):
                continue
            if protector and (key := protector.table.key_among_cells(name)):
                is_safe = key in protector.seen and protector.seen[key].version is not None
            else:
                is_safe = name in of_scripts or (replayed.gives(name) and name not in self.unkept)
            own += [] if is_safe else [name]
        return own


def _is_the_shells(host: OpContext, name: str) -> bool:
    hidden = host.shell.user_ns_hidden
    return name in ("_", "_exit_code") or (name in hidden and hidden[name] is host.namespace[name])


@dataclass(frozen=True)
class DropSetAside(Op[None]):
    """Frees the variables of scripts that earlier workers have set aside."""

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        from tpunb.scripts.running import Scripts

        host.states[Scripts].leftovers.drop_shelved()
