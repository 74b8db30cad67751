"""What a listener gives `launching.py` to follow the launches of one program."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Stage(enum.IntEnum):
    """A listener's place. Followers are told in this order before a launch, and in the opposite order after it."""

    OBSERVER = enum.auto()  # only looks on, as a timer does
    QUEUE = enum.auto()  # notes what is queued, which an observer may ask about
    CHECK = enum.auto()  # may refuse a launch for reasons of this host's, before the others hear of it
    GUARD = enum.auto()
    CHIP = enum.auto()  # the stand-in for a chip, which sees only what is really launched


class Needs(enum.IntEnum):
    """How much a follower must see. Each kind includes those before it, and makes a launch slower."""

    OUTPUTS = enum.auto()  # `before` may not be called, and the token is then None
    MOMENT = enum.auto()  # `before` is called, but perhaps without the arguments
    ARGUMENTS = enum.auto()
    PYTHON_PATH = enum.auto()  # every launch goes through `surround`


class Results(NamedTuple):
    values: Sequence[Any]  # what JAX gets back
    arrays: Sequence[Any]  # the plain arrays in those, and in the refs that the program has changed


class Follower:
    """Follows one program, on whichever thread launches it. It must not refer to the executable or to its call."""

    needs = Needs.OUTPUTS
    output_tree: Any = None  # of what the caller gets, once the program is ready for the fast path

    def before(self, arguments: Sequence[Any]) -> Any:
        """Is given the arguments that the program uses, as the caller gave them. It returns a token for `after`.

        If it raises, nothing is launched or donated. `after` isn't called for a launch that fails.
        """

    def after(self, token: Any, outputs: Sequence[Any]) -> None:
        """Is given the plain arrays that the launch will fill."""

    def surround(self, arguments: Sequence[Any], launch: Callable[[], Results]) -> Results:
        """Takes the place of the other two on JAX's Python path, which at least a program's first launch takes."""
        token = self.before(arguments)
        results = launch()
        self.after(token, results.arrays)
        return results
