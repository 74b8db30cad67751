"""Puts back what a script has changed in its process, which goes on serving cells."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from tpunb.process import hooks
from tpunb.process.frames import is_library_file
from tpunb.process.imports import library_being_imported
from tpunb.process.patches import Patches

_OF_SYS = ("argv", "stdin", "stdout", "stderr", "excepthook", "exit")


@contextlib.contextmanager
def restored() -> Iterator[None]:
    directory, main, values = os.getcwd(), sys.modules["__main__"], {name: getattr(sys, name) for name in _OF_SYS}
    try:
        with _environment(), _signals(), _loggers(), warnings.catch_warnings():
            yield
    finally:
        vars(sys).update(values)
        sys.modules["__main__"] = main
        os.chdir(directory)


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
    dumping, patches = set(), Patches()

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
        signal.alarm(0)
        faulthandler.cancel_dump_traceback_later()
        for number in dumping:
            faulthandler.unregister(number)
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


class _LoggerState(NamedTuple):
    handlers: list[logging.Handler]
    level: int = logging.NOTSET
    disabled: bool = False
    propagate: bool = True


def _all_loggers() -> list[logging.Logger]:
    return [
        logging.root,
        *(one for one in list(logging.root.manager.loggerDict.values()) if isinstance(one, logging.Logger)),
    ]


@contextlib.contextmanager
def _loggers() -> Iterator[None]:
    before = {one: _LoggerState(list(one.handlers), one.level, one.disabled, one.propagate) for one in _all_loggers()}
    disabled_up_to = logging.root.manager.disable
    logging.root.handlers = []  # or `basicConfig` would do nothing
    try:
        yield
    finally:
        for logger in _all_loggers():
            state = before.get(logger) or _first_state(logger)
            for handler in logger.handlers:
                if handler not in state.handlers and isinstance(handler, logging.FileHandler):
                    handler.close()
            logger.handlers, logger.disabled, logger.propagate = state.handlers, state.disabled, state.propagate
            logger.setLevel(state.level)
        logging.disable(disabled_up_to)


def _first_state(logger: logging.Logger) -> _LoggerState:
    """What to leave of a logger that was made during the script. A library sets its own up only once."""
    file = getattr(sys.modules.get(logger.name.partition(".")[0]), "__file__", None)
    if logger.name == "__main__" or not (file and is_library_file(file)):
        return _LoggerState([])
    handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.FileHandler)]
    return _LoggerState(handlers, logger.level, False, logger.propagate)
