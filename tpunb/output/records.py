"""What a request sends back while it runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Text:
    """Finished lines, without their newlines. Lines that one call wrote together are one entry."""

    stream: str
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Unfinished:
    """Output that may still change, such as a progress bar, as pairs of a stream and a line. Each replaces the last."""

    lines: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Display:
    """Something that a cell has displayed, by MIME type. With `update`, it replaces the display with its id."""

    data: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Clear:
    """The cell has cleared its output. With `wait`, that happens only when more output comes."""

    wait: bool = False


@dataclass(frozen=True)
class Notice:
    """What the request is waiting for. Each replaces the last, and an empty one removes it."""

    text: str


@dataclass(frozen=True)
class Stage:
    """A stage of connecting or restarting has begun, or has news."""

    name: str
    detail: str = ""


@dataclass(frozen=True)
class Dropped:
    """Records were dropped here, as too many had gone unread."""

    count: int


@dataclass(frozen=True)
class Question:
    """A rank waits in `input()` or `getpass()`. Equal questions of several ranks are asked once."""

    request_id: str
    prompt: str
    is_secret: bool
    number: int  # how often the rank has asked this before, in this request


@dataclass(frozen=True)
class Held:
    """A rank is being held. As this travels with its output, all that it printed before has arrived."""

    serial: int  # which of the request's holds this is
    where: str
    weights: str = ""  # a sentence on which variables have the newest


@dataclass(frozen=True)
class Paused:
    """All ranks are held until the user resumes them. A notebook that waits for the request now stops waiting."""

    places: str


Output = Text | Unfinished | Display | Clear | Question | Held


def size_of(record: object) -> int:
    """About how many bytes a record holds, if it is of a kind that can be large."""
    if isinstance(record, Text):
        return sum(map(len, record.lines))
    if isinstance(record, Display):
        return sum(len(data) for data in record.data.values() if isinstance(data, str))
    return 0
