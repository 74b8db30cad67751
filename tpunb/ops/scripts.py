"""Checking that the hosts have a script."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.ops.base import Op
from tpunb.scripts import finding

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class FindScript(Op[None]):
    target: str
    is_module: bool

    runs_user_code = False

    def run(self, host: OpContext) -> None:
        if not finding.is_here(self.target, self.is_module):
            raise finding.not_found(self.target, self.is_module)
