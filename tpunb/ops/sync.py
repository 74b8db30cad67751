"""Updating the hosts' copy of a project's code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.ops.base import Op
from tpunb.protocol.requests import Replay

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class SyncCode(Op[tuple[str, ...]]):
    """Writes files, and reloads the modules among them. It gives a message for each module that failed to reload."""

    files: dict[str, bytes | None]  # None deletes the file
    roots: list[str]  # the directories to import from
    is_whole: bool  # whether `files` are all there are, and not only the changes

    runs_user_code = False  # or it would have to be sent before itself

    @property
    def replay(self) -> Replay:
        return Replay.INSTEAD_OF_EARLIER if self.is_whole else Replay.AFTER_EARLIER

    def run(self, host: OpContext) -> tuple[str, ...]:
        has_reloaded, failures = host.reloader.update(self.files, self.roots, self.is_whole, host.namespace)
        if has_reloaded and host.backend.trace_cache:
            host.backend.trace_cache.clear_caches()
        return failures
