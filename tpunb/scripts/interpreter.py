"""Gives a script the settings of a new Python interpreter, and the cells their own again afterwards."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import decimal
import functools
import gc
import logging
import multiprocessing
import random
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tpunb.backends.base import Backend
from tpunb.process.frames import is_library_file, is_user_file, never_interrupt
from tpunb.protection.pinning.places import sparing_randomness

never_interrupt(__file__)
_ABSENT = object()
_HOOKS = ("excepthook", "unraisablehook", "displayhook", "breakpointhook")
_ATTRIBUTES = {
    sys: ("argv", "exit", "dont_write_bytecode", "tracebacklimit", *_HOOKS),
    threading: ("excepthook",),
    tempfile: ("tempdir",),
}
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (sys.getswitchinterval, sys.setswitchinterval),
    (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    (sys.getprofile, sys.setprofile),
    (sys.gettrace, sys.settrace),
    (threading.getprofile, threading.setprofile),
    (threading.gettrace, threading.settrace),
    (socket.getdefaulttimeout, socket.setdefaulttimeout),
    (gc.isenabled, lambda was_on: gc.enable() if was_on else gc.disable()),
    (gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds)),
    (gc.get_debug, gc.set_debug),
    (gc.get_freeze_count, lambda count: None if count else gc.unfreeze()),
    (logging.getLoggerClass, logging.setLoggerClass),
    (logging.getLogRecordFactory, logging.setLogRecordFactory),
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
    (asyncio.get_event_loop_policy, asyncio.set_event_loop_policy),
    (lambda: multiprocessing.get_start_method(True), lambda method: multiprocessing.set_start_method(method, True)),
)


@contextlib.contextmanager
def restored(backend: Backend) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        for module, names in _ATTRIBUTES.items():
            stack.callback(_put_back, module, {name: vars(module).get(name, _ABSENT) for name in names})
        for get, put in _SETTINGS:
            stack.callback(put, get())
        for hooks in (sys.meta_path, sys.path_hooks, gc.callbacks):
            stack.callback(_remove_users, hooks, list(hooks))
        random.seed()
        np.random.seed()
        asyncio.set_event_loop_policy(None)
        multiprocessing.set_start_method(None, force=True)
        with (
            _patches_undone(),
            _loggers(),
            warnings.catch_warnings(),
            decimal.localcontext(),
            np.errstate(**np.geterr()),
            np.printoptions(),
            sparing_randomness(backend),
        ):
            yield


def _put_back(module: ModuleType, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is _ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value


def _is_users(value: Any) -> bool:
    """Whether it is a function or a class of the user's, or an instance of one."""
    if type(value) is functools.partial:
        return True  # a library has little reason to put one in the place of another's function
    if type(value) is FunctionType:
        return is_user_file(value.__code__.co_filename)
    home = (value if issubclass(type(value), type) else type(value)).__module__
    return home == "__main__" or is_user_file(getattr(sys.modules.get(home), "__file__", None) or "<frozen>")


def _remove_users(hooks: list[Any], earlier: list[Any]) -> None:
    """Those that a library has added stay, as it would not add them again."""
    hooks[:] = [hook for hook in hooks if hook in earlier or not _is_users(hook)]


@contextlib.contextmanager
def _patches_undone() -> Iterator[None]:
    """Puts back the builtins, and what the script has replaced with its own code in the modules that were loaded."""
    modules = [one for name, one in list(sys.modules.items()) if type(one) is ModuleType and name != "__main__"]
    before = {module: dict(vars(module)) for module in modules}
    try:
        yield
    finally:
        _put_back(builtins, dict.fromkeys(vars(builtins), _ABSENT) | before[builtins])
        for module, earlier in before.items():
            now = vars(module)
            changed = {name: old for name, old in earlier.items() if now.get(name, old) is not old and callable(old)}
            now.update({name: old for name, old in changed.items() if _is_users(now[name])})


class _LoggerState(NamedTuple):
    handlers: list[logging.Handler]
    filters: list[Any]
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
    before = {
        one: _LoggerState(list(one.handlers), list(one.filters), one.level, one.disabled, one.propagate)
        for one in _all_loggers()
    }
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
            logger.filters = state.filters
            logger.setLevel(state.level)
        logging.captureWarnings(False)  # which would otherwise do nothing for the next script
        logging.disable(disabled_up_to)


def _first_state(logger: logging.Logger) -> _LoggerState:
    """What to leave of a logger that was made during the script. A library sets its own up only once."""
    file = getattr(sys.modules.get(logger.name.partition(".")[0]), "__file__", None)
    if logger.name == "__main__" or not (file and is_library_file(file)):
        return _LoggerState([], [])
    handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.FileHandler)]
    filters = [one for one in logger.filters if not _is_users(one)]
    return _LoggerState(handlers, filters, logger.level, False, logger.propagate)
