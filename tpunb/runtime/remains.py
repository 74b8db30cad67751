"""What failed cells and stopped runs have left behind. Its arrays give way when the devices need the room."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

from tpunb.backends.capabilities import Parking
from tpunb.model.units import format_bytes


@dataclass
class Remains:
    """Nothing else of tpunb's may refer to these, or their arrays would count as being in use."""

    error: BaseException | None = None
    debugger: Any = None
    kept: dict[str, dict[str, Any]] = field(default_factory=dict)
    lent: dict[str, Any] = field(default_factory=dict)
    hidden: dict[str, Any] = field(default_factory=dict)  # the cells' own values of the names that are lent
    replaced: dict[str, tuple[Any, str]] = field(default_factory=dict)  # for %tpu_undo, each with what replaced it
    scopes: dict[str, Any] = field(default_factory=dict)  # the homes of protected variables, which may have ended


class Returns:
    """Brings back parked arrays that have come into the user's variables, as soon as there is room for them."""

    def __init__(self, parking: Parking | None, namespace: dict[str, Any]) -> None:
        self._parking, self._namespace = parking, namespace
        self._is_due = self._has_told = False

    def expect(self) -> None:
        self._is_due, self._has_told = True, False

    def before_statement(self) -> None:
        if not (self._is_due and self._parking):
            return
        if self._has_told and not self._parking.may_have_more_room():  # a try walks all the variables
            return
        left = self._parking.bring_back([self._namespace], is_pressing=True)
        self._is_due = left > 0
        if left and not self._has_told:
            self._has_told = True
            print(
                f"The variables have {format_bytes(left)} of arrays for which the devices have no room. Those wait in "
                "the host's memory, and go back once you have freed enough. %tpu_memory names them.",
                file=sys.stderr,
            )
