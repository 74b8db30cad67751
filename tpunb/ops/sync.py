"""Updating the hosts' copy of a project's files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpunb.files.synced import SyncedPath
from tpunb.ops.base import Op
from tpunb.protocol.requests import Replay

if TYPE_CHECKING:
    from tpunb.ops.context import OpContext


@dataclass(frozen=True)
class SyncReport:
    warning: str | None  # to be said once
    stale: tuple[str, ...]  # a message for each module that runs older code than its file's
    is_behind: bool  # whether some modules wait for another `SyncCode` to reload them


@dataclass(frozen=True)
class SyncCode(Op[SyncReport]):
    """Writes files, and reloads the modules among them."""

    files: dict[str, bytes | None]  # None deletes the file
    paths: tuple[SyncedPath, ...]
    is_whole: bool  # whether `files` are all there are, and not only the changes
    reloads: bool  # False before a script, which imports its modules anew

    runs_user_code = False  # or it would have to be sent before itself

    @property
    def replay(self) -> Replay:
        return Replay.INSTEAD_OF_EARLIER if self.is_whole else Replay.AFTER_EARLIER

    def run(self, host: OpContext) -> SyncReport:
        reloader = host.reloader
        warning = reloader.update(self.files, self.paths, self.is_whole)
        if reloader.outdated and self.reloads:
            try:
                reloader.reload()
            finally:
                if host.backend.trace_cache:
                    host.backend.trace_cache.clear_caches()
        stale = tuple(reloader.failures.values()) if self.reloads else ()
        return SyncReport(warning, stale, bool(reloader.outdated))
