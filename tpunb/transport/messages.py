"""Typed messages, their frames on a socket, and how a message finds the method that handles it.

A message is a dataclass. One that derives from `Call[R]` is answered with an `R`, and any other is one-way. To find the
code that handles a message, search for `@handles(ItsName)`.
"""

from __future__ import annotations

import enum
import functools
import pickle
import struct
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tpunb.model.errors import TpunbError
from tpunb.process.log import logger

Result = TypeVar("Result", covariant=True)
Message = TypeVar("Message")
Handler = TypeVar("Handler")
Returned = TypeVar("Returned")

# A frame is this header and then a pickle. The header holds the frame's kind, its token and the pickle's size. An
# answer
# repeats the token of its call, so even a call that can't be unpickled can be answered.
HEADER = struct.Struct("!BQQ")


class FrameKind(enum.IntEnum):
    ONE_WAY = 0
    CALL = 1
    RESULT = 2
    ERROR = 3


class Call(Generic[Result]):
    """A message whose sender waits for a result."""


def encode(message: object) -> bytes:
    return pickle.dumps(message, protocol=5)


def frame(kind: FrameKind, token: int, body: bytes) -> bytes:
    return HEADER.pack(kind, token, len(body)) + body


def handles(
    kind: type[Message],
) -> Callable[[Callable[[Handler, Message], Returned]], Callable[[Handler, Message], Returned]]:
    """Marks the method that `dispatch` gives messages of this class, and of its subclasses."""

    def mark(method: Callable[[Handler, Message], Returned]) -> Callable[[Handler, Message], Returned]:
        vars(method)["handled_kind"] = kind
        return method

    return mark


def routes(handler_class: type) -> dict[type, Callable[[Any, Any], Any]]:
    """Maps each class of message that `handler_class` handles to its method."""
    methods = vars(handler_class).values()
    return {method.handled_kind: method for method in methods if hasattr(method, "handled_kind")}


@functools.cache
def _method_for(handler_class: type, kind: type) -> Callable[[Any, Any], Any]:
    known = routes(handler_class)
    for base in kind.__mro__:
        if base in known:
            return known[base]
    raise TypeError(f"{handler_class.__name__} has no method marked @handles({kind.__name__})")


def dispatch(handler: object, message: object) -> Any:
    """Gives `message` to the method of `handler` that is marked for it, and returns what that returns."""
    handler_class: type = type(handler)
    kind: type = type(message)
    return _method_for(handler_class, kind)(handler, message)


def as_sendable(error: Exception) -> TpunbError:
    """An error that the other end can unpickle and show. One that tpunb didn't mean to raise is logged too."""
    if isinstance(error, TpunbError):
        return error
    logger.error("Unexpected error.", exc_info=error)
    return TpunbError("tpunb failed unexpectedly:\n" + "".join(traceback.format_exception(error)))
