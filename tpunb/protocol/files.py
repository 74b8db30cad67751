"""The calls with which the notebook fetches files from an agent. `agent/files.py` answers them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from tpunb.files.listing import Listing
from tpunb.files.reading import Span
from tpunb.transport.blobs import BlobId
from tpunb.transport.messages import Call

Result = TypeVar("Result")


class FileCall(Call[Result]):
    pass


@dataclass(frozen=True)
class ListFiles(FileCall[Listing | None]):
    path: str  # as the user gave it


@dataclass(frozen=True)
class DigestSpans(FileCall[list[int | None]]):
    spans: list[Span]


@dataclass(frozen=True)
class ReadFiles(FileCall[BlobId]):
    """Gives a blob that holds the next `reading.Part`."""

    paths: list[str]  # with none, it goes on with those of the owner's previous call
    owner: str
    part: int  # counts the owner's calls, so that no part can be missed
