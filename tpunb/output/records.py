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
    """What follows a host's finished output for now, as (stream, line). Each replaces the last."""

    lines: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Display:
    data: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Clear:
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


Output = Text | Unfinished | Display | Clear
