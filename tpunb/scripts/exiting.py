"""Does at the end of a script what Python does at exit: it waits for threads, and then calls `atexit` functions."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from tpunb.process import hooks
from tpunb.process.imports import library_being_imported
from tpunb.process.patches import Patches
from tpunb.runtime.context import Runtime

_QUIET_SECONDS = 3.0
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@contextlib.contextmanager
def as_at_exit(runtime: Runtime) -> Iterator[None]:
    state, earlier_threads = runtime.own_thread("run_script"), set(threading.enumerate())
    calls: list[functools.partial[Any]] = []

    def register(original: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2)
        file = caller.f_code.co_filename
        is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
        # These register once for the whole process, and their functions would take it apart.
        if is_standard or runtime.backend.is_framework(caller) or library_being_imported(caller):
            return original(function, *args, **kwargs)
        calls.append(functools.partial(function, *args, **kwargs))
        return function

    def unregister(original: Any, function: Callable[..., Any]) -> None:
        original(function)
        calls[:] = [call for call in calls if call.func != function]

    def patch(patches: Patches) -> None:
        patches.wrap(atexit, "register", register)
        patches.wrap(atexit, "unregister", unregister)

    patches = Patches()
    hooks.SCRIPT_EXIT.install(patch, within=patches)
    try:
        yield
        _wait_for_threads(earlier_threads)
    finally:
        try:
            while calls and not state.forced:
                _call(calls.pop())
        finally:
            patches.undo()


def _wait_for_threads(earlier: set[threading.Thread]) -> None:
    while threads := [one for one in threading.enumerate() if not (one in earlier or one.daemon or _is_pooled(one))]:
        threads[0].join(_QUIET_SECONDS)
        if threads[0].is_alive():
            print(f"The script has ended. Waiting for its thread {threads[0].name!r}.", file=sys.stderr)
            threads[0].join()


def _is_pooled(thread: threading.Thread) -> bool:
    """Whether it belongs to an executor, which ends its threads only when the process exits."""
    target = getattr(thread, "_target", None) or type(thread)
    return getattr(target, "__module__", "").startswith("concurrent.futures")


def _call(function: Callable[[], Any]) -> None:
    try:
        function()
    except SystemExit:
        pass
    except Exception as error:
        print("An atexit function of the script failed:", file=sys.stderr)
        traceback.print_exception(error)
