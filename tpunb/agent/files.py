"""An agent's answers for `%tpu_fetch`. They don't need the worker, which may be busy or dead."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from typing import TypeVar

from tpunb.files import reading
from tpunb.files.reading import Listing
from tpunb.model.errors import TpunbError
from tpunb.protocol.files import DigestSpans, FileCall, ListFiles, ReadSpans
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.blobs import BlobId
from tpunb.transport.messages import dispatch, handles
from tpunb.transport.serialization import wrap

Result = TypeVar("Result")


class Files:
    def __init__(self, blobs: BlobStore, working_directory: Callable[[], str]) -> None:
        self._blobs, self._working_directory = blobs, working_directory

    async def answer(self, call: FileCall[Result]) -> Result:
        try:
            return await asyncio.to_thread(dispatch, self, call)
        except OSError as error:
            raise TpunbError(f"Can't read {error.filename}: {error.strerror}.") from None

    @handles(ListFiles)
    def list_files(self, message: ListFiles) -> Listing | None:
        return reading.list_files(os.path.join(self._working_directory(), os.path.expanduser(message.path)))

    @handles(DigestSpans)
    def digest_spans(self, message: DigestSpans) -> list[int]:
        return [reading.digest(span) for span in message.spans]

    @handles(ReadSpans)
    def read_spans(self, message: ReadSpans) -> BlobId:
        return self._blobs.offer(message.owner, wrap([reading.read(span) for span in message.spans]))
