"""The calls with which the notebook fetches files from an agent. `agent/files.py` answers them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from tpunb.files.reading import Listing, Span
from tpunb.transport.blobs import BlobId
from tpunb.transport.messages import Call

Result = TypeVar("Result")


class FileCall(Call[Result]):
    pass


@dataclass(frozen=True)
class ListFiles(FileCall[Listing | None]):
    path: str  # as the user gave it


@dataclass(frozen=True)
class DigestSpans(FileCall[list[int]]):
    spans: list[Span]


@dataclass(frozen=True)
class ReadSpans(FileCall[BlobId]):
    """Gives a blob that holds a list of the spans' bytes."""

    spans: list[Span]
    owner: str
