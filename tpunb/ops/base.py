"""What an operation is.

To add one, write a frozen dataclass that derives from `Op[YourResult]`, and give it a `run` method. Its fields are its
arguments. The notebook then calls `session.run(YourOp(...))`, and gets each rank's result. There is no table to add it
to: an operation is pickled by the name of its class, and all processes of a connection have the same code.

`values.py` has short examples, and `docs/architecture.md` goes through the steps.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from tpunb.guard.votes import Strictness
from tpunb.protocol.requests import Failure, Replay, Request
from tpunb.transport.blobs import Payload
from tpunb.transport.serialization import Parcel

if TYPE_CHECKING:  # it imports IPython, which the controller and a plain script don't need
    from tpunb.ops.context import OpContext, WorkerParts

Result = TypeVar("Result", covariant=True)
_SEARCHED_BYTES = 1 << 20


class Op(abc.ABC, Generic[Result]):
    """Work for the workers' main threads, which run all operations in one order.

    An operation and its result are pickled plainly, whatever their size. A user's value must be inside a `Parcel`,
    from `pack`, because it may hold classes that the other side lacks. An operation's module is imported by the
    notebook too, so it must not import a framework: use `host.backend`.
    """

    # Whether edits to synced files are sent first. Set it to False only if the operation never runs the user's code.
    runs_user_code: ClassVar[bool] = True
    # Whether it imports the user's modules anew, so that edited ones need no reload first.
    imports_anew: ClassVar[bool] = False
    # Whether its output begins with what the user's threads have printed between cells.
    shows_earlier_output: ClassVar[bool] = False
    # Whether it warns of threads that have died. That suits operations that a user waits for.
    reports_dead_threads: ClassVar[bool] = False
    # Whether `input()` and `breakpoint()` reach the user. A breakpoint makes `Session.run` return without results.
    reaches_the_user: ClassVar[bool] = False
    # Whether it is a training run, whose reports are recorded.
    is_run: ClassVar[bool] = False
    # Whether it is a setup cell that runs again. What it assigns is about to be replaced, and is not copied.
    is_replay: ClassVar[bool] = False
    # Whether it is a setup cell, on its first run or in a replay.
    is_setup: ClassVar[bool] = False
    # Whether it may run between the steps even of a run in the foreground.
    between_steps: ClassVar[bool] = False
    # Whether it is a push, which a replay sends again.
    is_push: ClassVar[bool] = False
    # The number at the prompt of the notebook's cell. An operation that has a `source` makes this one of its fields.
    cell_number: int | None = None

    @abc.abstractmethod
    def run(self, host: OpContext) -> Result:
        """Does the work on one rank. A TpunbError that it raises reaches the user as a plain message."""

    @property
    def source(self) -> str | None:
        """The code, if the operation runs a cell. It then gets a cell's number."""
        return None

    @property
    def text(self) -> str:
        """Has the names of the variables that it may use. Those that were set aside for a script then come back."""
        return " ".join(_texts_in(vars(self))) if self.runs_user_code and not self.is_push else ""

    @property
    def changes_variables(self) -> bool:
        """Whether it may change a variable. If it has changed a protected one, a copy follows."""
        return self.runs_user_code

    @property
    def replay(self) -> Replay:
        """Whether the controller runs the operation again after each restart."""
        return Replay.NEVER

    @property
    def assigns(self) -> tuple[str, ...]:
        """The variables that it assigns, as far as its source doesn't show them."""
        return ()

    def tolerates(self, rank: int, failure: Failure) -> bool:
        """Whether the operation can do without a rank that has failed like this."""
        return False

    def in_envelope(
        self,
        request_id: str,
        session: str,
        body: Payload,
        ranks: tuple[int, ...] | None = None,
        strictness: Strictness = Strictness.FULL,
    ) -> Request:
        """The request that carries this operation. `body` is the operation, wrapped."""
        name = type(self).__name__
        return Request(
            request_id,
            session,
            name,
            body,
            ranks,
            strictness,
            self.source,
            self.is_run,
            replay=self.replay,
            cell_number=self.cell_number,
            is_replay=self.is_replay,
            assigns=self.assigns,
            expression=self.expr if isinstance(self, Look) else "",
            is_setup=self.is_setup,
            is_push=self.is_push,
            between_steps=self.between_steps,
        )


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Parcel):  # which has the names that its functions read
        yield bytes(value.body[:_SEARCHED_BYTES]).decode(errors="replace")
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)


class Look(Op[Result]):
    """An operation that only looks at an expression's value."""

    expr: str

    @property
    def changes_variables(self) -> bool:
        return "(" in self.expr or ":=" in self.expr


class SideOp(abc.ABC, Generic[Result]):
    """A short question to one worker, which it answers on another thread even while it runs a cell.

    The notebook calls `session.run_aside(YourOp(...), rank)`. A side operation must not vote, and its result must be
    small. It may launch a program only on one device, and only inside `Idleness.borrowed`.
    """

    @abc.abstractmethod
    def run(self, host: WorkerParts) -> Result: ...
