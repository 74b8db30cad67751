"""Giving fresh workers the values that the controller has kept for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.ops.base import Op
from tpunb.protection.pinning.attempt import Attempt, Records
from tpunb.protection.pinning.replayed import ReplayedVariables, give_latest
from tpunb.protocol.runs import PINNED
from tpunb.protocol.setup_cells import LatestValue
from tpunb.training.exchanges import Peers, flush_together

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class GiveLatest(Op[None]):
    """Gives a variable of a setup cell or a push the value that it got later. A replay treats it as a push."""

    name: str
    value: LatestValue

    is_push = True

    @property
    def assigns(self) -> tuple[str, ...]:
        return (self.name,)

    def run(self, host: OpContext) -> None:
        give_latest(host.runtime, self.name, self.value)


@dataclass(frozen=True)
class FollowReplayed(Op[None]):
    """Tells fresh workers which variables a replay assigns, as cells may give them values without one."""

    names: frozenset[str]

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        host.states[ReplayedVariables].follow_absent(self.names)


@dataclass(frozen=True)
class HandOverPins(Op[None]):
    """Leaves a rank its records, for the retry that follows."""

    records: Records

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        host.states[HandOverPins] = self.records


@dataclass(frozen=True)
class CheckPins(Op[None]):
    """Fails if the retry would be refused."""

    run_id: str

    changes_variables = False

    def run(self, host: OpContext) -> None:
        attempt_at(self.run_id, host).check_retry(host.states.get(HandOverPins, ()))


def attempt_at(run_id: str, host: OpContext) -> Attempt:
    what = "train(retries)"
    flush_together(what)
    return Attempt(host.runtime, run_id, lambda pinned: host.topics.publish(PINNED, pinned), lambda: Peers(what))
