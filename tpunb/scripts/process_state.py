"""Puts back what a script has changed of what the system keeps for its process, which goes on serving cells."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import locale
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tpunb.process import hooks
from tpunb.process.frames import never_interrupt
from tpunb.process.imports import library_being_imported
from tpunb.process.patches import Patches

never_interrupt(__file__)
_STREAMS = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")
_LIMITS = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
_FILE_TYPES = frozenset(map(id, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)))  # some types have no hash


@contextlib.contextmanager
def restored(main: ModuleType) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        stack.callback(os.umask, mask := os.umask(0o22))
        os.umask(mask)
        for number in _LIMITS:
            stack.callback(_set_limit, number, resource.getrlimit(number))
        if sys.platform == "linux":
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        stack.callback(locale.setlocale, locale.LC_ALL, locale.setlocale(locale.LC_ALL))
        stack.callback(time.tzset)
        with _environment(), _signals(), _files(main):
            yield


def _set_limit(number: int, limits: tuple[int, int]) -> None:
    try:
        resource.setrlimit(number, limits)
    except (ValueError, OSError):  # only root can raise a hard limit again
        hard = resource.getrlimit(number)[1]
        resource.setrlimit(number, (min(limits[0], hard) if limits[0] >= 0 else hard, hard))


@contextlib.contextmanager
def _files(main: ModuleType) -> Iterator[None]:
    streams, descriptors = {name: getattr(sys, name) for name in _STREAMS}, [os.dup(number) for number in range(3)]
    # It may close these, as `exit()` does the first. The worker's `sys.stdout` and `sys.stderr` stay open anyway.
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)
    try:
        yield
    finally:
        workers = set(map(id, streams.values()))
        own = [value for value in (sys.stdout, sys.stderr, *vars(main).values()) if id(value) not in workers]
        vars(sys).update(streams)
        _finish_files(own)
        for number, saved in enumerate(descriptors):
            os.dup2(saved, number)
            os.close(saved)


def _finish_files(own: list[Any]) -> None:
    """Closes the script's variables that it has written to, and flushes the other files, which a library may need."""
    for file in [one for one in gc.get_objects() if id(type(one)) in _FILE_TYPES]:
        with contextlib.suppress(OSError, ValueError):  # it is closed, or can't be written
            if file.writable():
                file.flush()
    for file in [one for one in own if issubclass(type(one), io.IOBase) and type(one) not in (io.StringIO, io.BytesIO)]:
        with contextlib.suppress(OSError, ValueError):  # likewise
            if file.writable():
                file.close()


@contextlib.contextmanager
def _environment() -> Iterator[None]:
    """Keeps what a library sets when it is imported, as it would not set that again."""
    wanted, patches = dict(os.environ), Patches()

    def putenv(original: Any, name: str | bytes, value: str | bytes) -> None:
        original(name, value)
        if library_being_imported(sys._getframe()):
            wanted[os.fsdecode(name)] = os.fsdecode(value)

    hooks.SCRIPT_ENVIRONMENT.install(lambda own: own.wrap(os, "putenv", putenv), within=patches)
    try:
        yield
    finally:
        patches.undo()
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})


@contextlib.contextmanager
def _signals() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    dumping, patches, mask = set(), Patches(), signal.pthread_sigmask(signal.SIG_BLOCK, ())
    wakeup = signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def register(original: Any, number: int, *args: Any, **options: Any) -> None:
        original(number, *args, **options)
        dumping.add(number)

    def patch(own: Patches) -> None:
        own.wrap(faulthandler, "register", register)
        own.replace(faulthandler, "enable", lambda *args, **options: None)  # it is on, and feeds the report of a crash

    hooks.SCRIPT_FAULT_HANDLER.install(patch, within=patches)
    try:
        yield
    finally:
        patches.undo()
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)
        signal.set_wakeup_fd(wakeup)
        for number in signal.sigpending() & signal.pthread_sigmask(signal.SIG_BLOCK, ()):
            signal.signal(number, signal.SIG_IGN)  # which discards it
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        faulthandler.cancel_dump_traceback_later()
        for number in dumping:
            faulthandler.unregister(number)
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
