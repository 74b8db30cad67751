"""A deadline for work that may be slow, and that must not be cut off while it makes progress."""

from __future__ import annotations

import time
from collections.abc import Callable


class Patience:
    """A timer that runs out when `seconds` have passed without any sign of progress."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self._clock = seconds, clock
        self._progress: object = None
        self._moved_at = clock()

    def has_run_out(self, progress: object) -> bool:
        """Returns whether `progress` has stayed the same for too long.

        `progress` is any value that changes when the work advances, such as a count of finished parts.
        """
        if progress != self._progress:
            self._progress, self._moved_at = progress, self._clock()
        return self._clock() - self._moved_at > self.seconds
