"""Ends the processes that a script has started."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.util
import os
import weakref
from concurrent.futures import Executor
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from tpunb.process import hooks
from tpunb.process.machine.ending import end_all, members_of

_HELPERS = ("resource_tracker import main", "forkserver import main")  # these serve the whole worker


class Children:
    """Those that start after it is made. As in a restart, a daemon that has made a session of its own is left alone."""

    def __init__(self) -> None:
        self.pools: weakref.WeakSet[Executor] = weakref.WeakSet()
        self._earlier, self._earlier_finalizers = set(members_of(os.getsid(0))), set(_finalizers())

    def release(self) -> list[BaseProcess]:
        """Closes pools and managers, and ends daemons, as `multiprocessing` does at exit. Returns those to wait for."""
        for pool in list(self.pools):
            pool.shutdown()
        self._finalize()
        earlier = {process.pid for process in self._earlier}
        own = [child for child in multiprocessing.active_children() if child.pid not in earlier]
        for child in own:
            if child.daemon:
                child.terminate()
        return [child for child in own if not child.daemon]

    def _finalize(self) -> None:
        """Or a pool would replace each of its processes that ends."""
        own = {key: one for key, one in _finalizers().items() if key not in self._earlier_finalizers}
        for key in sorted((key for key in own if key[0] is not None and key[0] >= 0), reverse=True):
            own[key]()

    def end(self) -> None:
        self._finalize()
        end_all(self._find)
        multiprocessing.active_children()  # which reaps them

    def _find(self) -> list[psutil.Process]:
        found = []
        for process in set(members_of(os.getsid(0))) - self._earlier:
            with contextlib.suppress(psutil.Error):  # it has ended since it was listed
                is_of_earlier = any(map(_is_of_a_cell, self._earlier.intersection(process.parents())))
                if not (is_of_earlier or _is_helper(process)):
                    found.append(process)
        return found


def _is_helper(process: psutil.Process) -> bool:
    return any(helper in word for word in process.cmdline() for helper in _HELPERS)


def _is_of_a_cell(earlier: psutil.Process) -> bool:
    return earlier.pid != os.getpid() and not _is_helper(earlier)


def _finalizers() -> dict[tuple, Any]:
    is_on = hooks.SCRIPT_CHILDREN.install_once()
    return dict(multiprocessing.util._finalizer_registry) if is_on else {}  # type: ignore[attr-defined]
