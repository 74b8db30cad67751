"""What cells have changed in their worker, apart from variables. New workers would not have it."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

from tpunb.guard.request_state import RequestState
from tpunb.protocol.requests import Request
from tpunb.runtime.context import Runtime
from tpunb.runtime.widgets.relay import HostWidgets


class CellChanges:
    """A `Watcher`. It notices what cells change in their process, unless they are setup cells, which are replayed."""

    def __init__(self, runtime: Runtime, widgets: HostWidgets) -> None:
        self._runtime, self._widgets = runtime, widgets
        self._before: dict[str, dict[tuple[str, str], Any]] = {}  # by request
        self._original: dict[tuple[str, str], Any] = {}

    def _look(self) -> dict[tuple[str, str], Any]:
        backend = self._runtime.backend
        parts: dict[str, Mapping[str, Any]] = {
            "changes to os.environ": os.environ,
            "changes to sys.path": dict.fromkeys(map(str, sys.path), True),
            "their working directory": {"": os.stat(".").st_ino},  # which has no name once it is deleted
            f"changes to {backend.name}'s settings": {"": backend.settings.get_state()},
            "widgets": dict.fromkeys(self._widgets.comms, True),
        }
        return {(title, name): value for title, values in parts.items() for name, value in values.items()}

    def before_request(self, request: Request, state: RequestState) -> None:
        if request.source is not None and not request.is_setup:
            self._before[request.id] = self._look()

    def after_request(self, request: Request, state: RequestState, error: BaseException | None) -> None:
        if (before := self._before.pop(request.id, None)) is not None and (now := self._look()) != before:
            for key in before.keys() | now.keys():
                if before.get(key) != now.get(key):
                    self._original.setdefault(key, before.get(key))

    def titles(self) -> Collection[str]:
        now = self._look()
        return sorted({key[0] for key, value in self._original.items() if now.get(key) != value})
