"""An agent's answers for `%tpu_fetch`. They don't need the worker, which may be busy or dead."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tpunb.files import listing, reading
from tpunb.files.listing import Listing
from tpunb.model.errors import TpunbError
from tpunb.protocol.files import DigestSpans, FileCall, ListFiles, ReadFiles
from tpunb.transport.blob_store import BlobStore
from tpunb.transport.blobs import BlobId
from tpunb.transport.messages import dispatch, handles
from tpunb.transport.serialization import wrap

_IDLE_SECONDS = 300.0  # after which a file that is half read is closed, as its notebook may be gone
Result = TypeVar("Result")


class Files:
    def __init__(self, blobs: BlobStore, working_directory: Callable[[], str]) -> None:
        self._blobs, self._working_directory = blobs, working_directory
        self._readings: dict[tuple[str, int], Iterator[reading.Part]] = {}  # by their owners and their next parts
        self._parts: dict[tuple[str, int], asyncio.Future[Any]] = {}  # a call is made again if its answer is lost

    async def answer(self, call: FileCall[Result]) -> Result:
        if not isinstance(call, ReadFiles):
            return await self._answer(call)
        if (key := (call.owner, call.part)) not in self._parts:
            self._parts.pop((call.owner, call.part - 1), None)
            self._parts[key] = asyncio.ensure_future(self._answer(call))
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._forget, *key)
        return await asyncio.shield(self._parts[key])

    async def _answer(self, call: FileCall[Result]) -> Result:
        try:
            return await asyncio.to_thread(dispatch, self, call)
        except OSError as error:
            raise TpunbError(f"Can't read {error.filename or 'a file'}: {error.strerror}.") from None

    def _forget(self, owner: str, part: int) -> None:
        self._parts.pop((owner, part), None)
        self._readings.pop((owner, part + 1), None)

    @handles(ListFiles)
    def list_files(self, message: ListFiles) -> Listing | None:
        return listing.list_files(self._working_directory(), message.path)

    @handles(DigestSpans)
    def digest_spans(self, message: DigestSpans) -> list[int | None]:
        return [reading.digest(span) for span in message.spans]

    @handles(ReadFiles)
    def read_files(self, message: ReadFiles) -> BlobId:
        parts = self._readings.pop((message.owner, message.part), None)
        if message.paths:
            parts = reading.read_in_parts(message.paths)
        if parts is None:
            raise TpunbError("The fetch was held up for too long, so nothing was written. Run it again.")
        items, has_more = next(parts)
        if has_more:
            self._readings[message.owner, message.part + 1] = parts
        return self._blobs.offer(message.owner, wrap((items, has_more)))
