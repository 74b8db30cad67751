"""Starts threads and tasks whose errors are logged, so that none of them can die unseen."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, ParamSpec, TypeVar

from tpunb.process.log import logger

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_tasks: set[asyncio.Task[Any]] = set()


@contextlib.contextmanager
def log_errors(doing: str) -> Iterator[None]:
    """Logs an error and goes on. It belongs round the body of a loop that must outlive one bad turn."""
    try:
        yield
    except Exception:
        logger.exception("Failed while %s.", doing)


def start_thread(
    name: str, target: Callable[Arguments, object], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> threading.Thread:
    """Runs `target` on a daemon thread. `%tpu_stacks` leaves the thread out, as its name begins with `tpunb-`."""

    def run() -> None:
        with log_errors(f"running the thread {name}"):
            target(*args, **kwargs)

    thread = threading.Thread(target=run, name=f"tpunb-{name}", daemon=True)
    thread.start()
    return thread


def spawn(coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Starts a task and holds on to it, since the event loop doesn't."""
    task = asyncio.get_running_loop().create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_finish)
    return task


def _finish(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and task.exception():
        logger.error("A task failed.", exc_info=task.exception())


def start_event_loop(name: str, main: Coroutine[Any, Any, None]) -> None:
    """Runs `main` in an event loop on a thread of its own. Errors in the loop's callbacks are logged too."""

    def log_callback_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        logger.error("%s", context["message"], exc_info=context.get("exception"))

    def run() -> None:
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(log_callback_error)
            runner.run(main)

    start_thread(name, run)
