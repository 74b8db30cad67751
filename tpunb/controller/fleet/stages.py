"""Runs one stage of a start on all hosts, shows its progress, and explains it if it fails or stands still."""

from __future__ import annotations

import asyncio
import statistics
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import format_ranges
from tpunb.model.patience import Patience
from tpunb.process.log import logger

Result = TypeVar("Result")
Progress = Callable[[str, str], None]  # is told a stage's name, and what it waits for


class Stages:
    """The stages of one start. `patience` is how many seconds each may go without progress."""

    def __init__(self, ranks: list[RankHandle], progress: Progress, patience: float) -> None:
        self._ranks, self._progress, self._patience = ranks, progress, patience
        self._failure: asyncio.Future[ConnectError] = asyncio.get_running_loop().create_future()

    def fail(self, error: ConnectError) -> None:
        """Has the present stage raise `error`, or else the next."""
        if not self._failure.done():
            self._failure.set_result(error)

    async def on_all(self, stage: str, act: Callable[[RankHandle], Awaitable[Result]]) -> dict[RankHandle, Result]:
        """Acts on every rank at once, since a runtime starts only when all of them do."""
        tasks = {handle: asyncio.ensure_future(act(handle)) for handle in self._ranks}
        everyone: asyncio.Future[Any] = asyncio.gather(*tasks.values())  # it ends at the first error
        everyone.add_done_callback(_mark_as_seen)
        try:
            await self._wait(stage, everyone, tasks)
            for handle, task in tasks.items():
                if task.done() and (error := task.exception()):
                    logger.warning("%s failed on worker %d.", stage, handle.worker_id, exc_info=error)
                    detail = error if isinstance(error, TpunbError) else f"{type(error).__name__}: {str(error)[-700:]}"
                    raise ConnectError(f"{stage} failed on worker {handle.worker_id}. {detail}")
        finally:
            for task in tasks.values():
                task.cancel()
                task.add_done_callback(_mark_as_seen)
        self._progress(stage, "")
        return {handle: task.result() for handle, task in tasks.items()}

    async def _wait(
        self, stage: str, everyone: asyncio.Future[Any], tasks: dict[RankHandle, asyncio.Task[Result]]
    ) -> None:
        patience = Patience(self._patience)
        while not everyone.done():
            late = [handle for handle, task in tasks.items() if not task.done()]
            if patience.has_run_out(_measure_progress(late)):
                raise ConnectError(await self._explain_lateness(stage, late))
            self._progress(stage, f"waiting for worker {format_ranges(handle.worker_id for handle in late)}")
            await asyncio.wait({everyone, self._failure}, timeout=0.25, return_when=asyncio.FIRST_COMPLETED)
            if self._failure.done():
                raise self._failure.result()

    async def _explain_lateness(self, stage: str, late: list[RankHandle]) -> str:
        shown = sorted((handle for handle in late if handle.agent), key=lambda handle: handle.worker_id)[:8]
        stacks = await asyncio.gather(*(handle.stack() for handle in shown))
        lines = [
            f"  worker {handle.worker_id}: {stack.state or (stack.main[-1] if stack.main else 'starting')}"
            for handle, stack in zip(shown, stacks)
        ]
        return "\n".join(
            [
                f"{stage}: worker {format_ranges(handle.worker_id for handle in late)} did not finish within "
                f"{self._patience:g} s of the last sign of progress.",
                *lines,
                "Check that those hosts are up and can reach each other, or allow longer with --timeout SECONDS.",
            ]
        )


def _mark_as_seen(future: asyncio.Future[Any]) -> None:
    """Keeps asyncio from logging an error that is only a consequence of the one that is reported."""
    if not future.cancelled():
        future.exception()


def _measure_progress(late: list[RankHandle]) -> tuple[int, int]:
    """Changes when a host finishes a stage, or when the others have spent another 0.25 s of CPU time on loading."""
    return len(late), int(4 * statistics.fmean([handle.loading_seconds for handle in late] or [0]))
