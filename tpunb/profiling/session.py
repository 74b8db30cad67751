"""A framework's tracing session that gives way to one of the user's."""

from __future__ import annotations

import threading
from typing import Any

from tpunb.model.errors import TpunbError
from tpunb.process.frames import never_interrupt
from tpunb.process.patches import Hook, Patches

never_interrupt(__file__)


class YieldingSession:
    """A process can have one session. A second one fails when it is stopped, which would end the user's run.

    `owner.name` is the class of sessions, which the framework's own `start_trace` looks up there too.
    """

    def __init__(self, hook: Hook, owner: Any, name: str, *options: Any) -> None:
        self._make, self._patches, self._lock = getattr(owner, name), Patches(), threading.Lock()
        self._session = self._make(*options)
        hook.require(lambda patches: patches.replace(owner, name, self._give_way), within=self._patches)

    def _give_way(self, *args: Any, **kwargs: Any) -> Any:
        self._end()
        return self._make(*args, **kwargs)

    def _end(self) -> bytes | None:
        with self._lock:
            self._patches.undo()
            session, self._session = self._session, None
            return session.stop() if session else None

    def stop(self) -> bytes:
        if (data := self._end()) is None:
            raise TpunbError(
                "The code started a trace of its own, and there can be only one, so the profile gave way. Show that "
                "trace with %tpu_profile --open, or profile again without it."
            )
        return data
