"""Does at the end of a script what Python does at exit, in its order: threads, `atexit` functions, and children."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from multiprocessing.process import BaseProcess
from types import CodeType, ModuleType
from typing import Any, NoReturn, cast

from tpunb.process import frames, hooks
from tpunb.process.imports import library_being_imported
from tpunb.process.patches import Patches
from tpunb.runtime.context import Runtime
from tpunb.scripts.children import Children

_QUIET_SECONDS = 3.0
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _ExitAtOnce(BaseException):
    """Stands for `os._exit(0)`, with which scripts get past threads that won't end."""


def execute(code: CodeType, main: ModuleType, good_statuses: Collection[int]) -> bool:
    """Returns whether the script has called `sys.exit`, and not come to its last line."""
    pid = os.getpid()
    try:
        exec(code, vars(main))
    except BaseException as error:
        if os.getpid() != pid:
            _end_fork(error)
        is_exit = isinstance(error, SystemExit) and not isinstance(error.__context__, KeyboardInterrupt)
        if is_exit and cast(SystemExit, error).code in (None, *good_statuses):
            return True
        raise
    if os.getpid() != pid:
        _end_fork(SystemExit())
    return False


def _end_fork(error: BaseException) -> NoReturn:
    """A child from `os.fork` has come to the end of the script, and must not go on as a second worker."""
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    status = error.code if isinstance(error, SystemExit) else 1
    os._exit(status if isinstance(status, int) else int(status is not None))


@contextlib.contextmanager
def as_at_exit(runtime: Runtime) -> Iterator[None]:
    state, earlier_threads, pid = runtime.own_thread("run_script"), set(threading.enumerate()), os.getpid()
    calls: list[functools.partial[Any]] = []
    tasks: weakref.WeakSet[futures.Future[Any]] = weakref.WeakSet()
    children = Children()

    def submit(original: Any, pool: futures.Executor, /, *args: Any, **kwargs: Any) -> Any:
        tasks.add(task := original(pool, *args, **kwargs))
        if isinstance(pool, futures.ProcessPoolExecutor):
            children.pools.add(pool)
        return task

    def exit_at_once(original: Any, status: int) -> None:
        if status == 0 and os.getpid() == pid and runtime.guard.state is state:
            raise _ExitAtOnce
        original(status)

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
        patches.wrap(os, "_exit", exit_at_once)
        for pool in (futures.ThreadPoolExecutor, futures.ProcessPoolExecutor):
            patches.wrap(pool, "submit", submit)

    with contextlib.ExitStack() as stack:
        hooks.SCRIPT_EXIT.install(patch, within=stack.enter_context(Patches()))
        stack.callback(children.end)
        stack.callback(_end_threads, earlier_threads, runtime.namespace)
        try:
            yield
            _wait_for_threads(earlier_threads)
            _wait_for("the tasks of its executors", lambda seconds: not futures.wait(_listed(tasks), seconds).not_done)
        except _ExitAtOnce:
            calls.clear()
            return
        except BaseException:  # they may be waiting for a host that has failed
            futures.wait(_listed(tasks), 0 if state.forced else _QUIET_SECONDS)
            raise
        finally:
            while calls and not state.forced:
                _call(calls.pop())
        for child in children.release():
            _wait_for(f"its process {child.name!r}", functools.partial(_has_ended, child))


def _listed(tasks: weakref.WeakSet[futures.Future[Any]]) -> list[futures.Future[Any]]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread has just added one
            return [task for task in tasks if not task.done()]


def _wait_for(what: str, has_ended: Callable[[float | None], bool]) -> None:
    if not has_ended(_QUIET_SECONDS):
        print(f"The script has ended. Waiting for {what}.", file=sys.stderr)
        has_ended(None)


def _has_ended(worker: threading.Thread | BaseProcess, seconds: float | None) -> bool:
    worker.join(seconds)
    return not worker.is_alive()


def _wait_for_threads(earlier: set[threading.Thread]) -> None:
    while threads := [one for one in threading.enumerate() if not (one in earlier or one.daemon or _is_pooled(one))]:
        _wait_for(f"its thread {threads[0].name!r}", functools.partial(_has_ended, threads[0]))


def _end_threads(earlier: set[threading.Thread], cells: dict[str, Any]) -> None:
    """Those that are in the script's own code get a SystemExit at their next line. A library may need its own again."""
    stacks = sys._current_frames()
    for thread in set(threading.enumerate()) - earlier:
        own = [] if _is_pooled(thread) else frames.user_frames(stacks.get(ident := thread.ident or 0))
        if own and own[-1].f_globals is not cells:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(SystemExit))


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
