"""Ends processes so that their shared memory goes with them."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable

import psutil

_PATIENCE_SECONDS = 4.0


def _is_resource_tracker(process: psutil.Process) -> bool:
    """Whether it is the helper of `multiprocessing`, or of a library that is derived from that."""
    return any("resource_tracker import main" in word for word in process.cmdline())


def end_all(find: Callable[[], Iterable[psutil.Process]]) -> None:
    """Kills what `find` lists, again and again, as a process may start another while it is being ended.

    A resource tracker is only waited for. Once its users have gone, it removes their shared memory, and ends.
    """
    deadline, are_some_left = time.monotonic() + _PATIENCE_SECONDS, True
    while are_some_left and time.monotonic() < deadline:
        are_some_left = False
        for process in find():
            with contextlib.suppress(psutil.Error):  # it has ended since it was listed, or is another user's
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    if not _is_resource_tracker(process):
                        process.kill()
                    are_some_left = True
        time.sleep(0.01 * are_some_left)


def members_of(session: int) -> Iterable[psutil.Process]:
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):  # it has just ended
            if pid and os.getsid(pid) == session:
                yield psutil.Process(pid)


def end_session(session: int) -> None:
    """Ends all that the leader of a session has started, apart from daemons that have made a session of their own."""
    end_all(lambda: members_of(session))


def main() -> None:
    end_session(int(sys.argv[1]))
