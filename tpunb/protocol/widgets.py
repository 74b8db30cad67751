"""Widgets that are made on the hosts, on their way to the page.

Every rank tells the controller what its widgets do. The controller keeps one state for each, and the notebook reads
what has changed. A change from the page goes the other way as an operation, in `ops/widgets.py`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from tpunb.protocol.topics import Topic
from tpunb.transport.messages import Call

State = dict[str, Any]  # what JSON can hold, and bytes


class Kind(enum.Enum):
    OPEN = enum.auto()
    UPDATE = enum.auto()
    CUSTOM = enum.auto()  # a message that is no part of the state; it has the keys "content" and "buffers"
    SETTLE = enum.auto()  # a request has ended, in which the rank wrote to this Output widget
    CLOSE = enum.auto()


@dataclass(frozen=True)
class WidgetEvent:
    rank: int
    model_id: str  # the same on all ranks that have made this widget
    kind: Kind
    state: State = field(default_factory=dict)


@dataclass(frozen=True)
class WidgetNews:
    version: int  # for the next read
    restarts: int  # when this changes, all earlier widgets have gone with their workers
    changed: dict[str, State]  # by model id; the whole state of a widget that is new to the reader
    messages: list[tuple[str, State]]  # the custom ones
    closed: list[str]


@dataclass(frozen=True)
class ReadWidgets(Call[WidgetNews]):
    since: int  # the version that the notebook has


WIDGET_EVENTS = Topic[WidgetEvent]("widget events")  # from workers to the controller
WIDGETS_CHANGED = Topic[None]("widgets changed")  # from the controller to the notebook
