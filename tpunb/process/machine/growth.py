"""Notices memory that is used for a moment, again and again, and is never given back."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import psutil

_NOISE_BYTES = 256 * 2**20


def resident_bytes() -> int:
    """It leaves out the pages of mapped files, such as a dataset's, which the kernel can drop at any time."""
    with contextlib.suppress(OSError):  # it is not Linux
        if sizes := re.findall(rb"^Rss(?:Anon|Shmem):\s*(\d+) kB", Path("/proc/self/status").read_bytes(), re.M):
            return 1024 * sum(map(int, sizes))
    return psutil.Process().memory_info().rss


def is_leak(kept_bytes: int, use_bytes: int) -> bool:
    """An allocator may well keep what a use or two have taken, for the next."""
    return kept_bytes > max(2 * use_bytes, _NOISE_BYTES)


class GrowthWatch:
    """Compares this process's size from one use to the next.

    Other code changes the size too, so no use is blamed for more than it took.
    """

    def __init__(self) -> None:
        self.kept_bytes = self._largest = self._taken = self._resident = 0

    @property
    def has_found_leak(self) -> bool:
        return is_leak(self.kept_bytes, self._largest)

    def note_use(self, nbytes: int) -> None:
        """Call it just before each use, when the one before is over."""
        resident = resident_bytes()
        growth = max(-self._taken, min(self._taken, resident - self._resident))
        self.kept_bytes, self._largest = max(0, self.kept_bytes + growth), max(self._largest, self._taken)
        self._taken, self._resident = nbytes, resident
