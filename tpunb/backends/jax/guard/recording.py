"""Has a simulated host note each launch that spans hosts, for the controller to compare. See `guard/ledger.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tpunb.backends.jax.guard.programs import Programs
from tpunb.backends.jax.hooks.followers import Follower, Needs
from tpunb.guard.guard import Guard
from tpunb.guard.votes import Program


def follow(guard: Guard, programs: Programs, executable: Any, call: Any) -> Follower | None:
    program = programs.describe(executable, call)
    return _Recording(guard, program) if program else None


class _Recording(Follower):
    needs = Needs.MOMENT

    def __init__(self, guard: Guard, program: Program) -> None:
        self._guard, self._program = guard, program

    def before(self, arguments: Sequence[Any]) -> None:
        self._guard.record(self._program)
