"""Says what a request that makes no progress is waiting for."""

from __future__ import annotations

import asyncio
import time

from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.scheduling.task import Task
from tpunb.guard.votes import Offer
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks

WAITING_SECONDS = 10.0
SILENT_SECONDS = 30.0
STOPPING_SECONDS = 1.0
_GROUPS_SHOWN = 8


def is_due(task: Task, now: float) -> bool:
    """Whether the task should have a notice."""
    agreement = task.agreement
    if agreement.progress != task.progress:
        task.progress, task.moved_at, task.uneven_since = agreement.progress, now, None
    if not (agreement.rounds or task.replies):
        task.uneven_since = None
    elif task.uneven_since is None:
        task.uneven_since = now
    return (
        any(reply.failure and reply.failure.kind == "error" for reply in task.replies.values())
        or now - (task.interrupted_at or now) > STOPPING_SECONDS
        or now - (task.diverged_at or now) > 3
        or now - (task.uneven_since or now) > WAITING_SECONDS
        or now - task.moved_at > SILENT_SECONDS
    )


async def whereabouts(task: Task, members: list[RankHandle]) -> str:
    """One line for each group of hosts that are in the same place."""
    states = {}
    for rank, reply in task.replies.items():
        failure = reply.failure
        states[rank] = f"raised {failure.headline}" if failure and failure.kind == "error" else "finished"
    for offers in task.agreement.rounds.values():
        states |= {rank: f"waiting at {_site(offer)} to run {offer.what}" for rank, offer in offers.items()}
    states |= dict.fromkeys(task.agreement.paused, "ready to stop")
    busy = [rank for rank in task.unfinished if rank not in states]
    for rank, stack in zip(busy, await asyncio.gather(*(members[rank].stack() for rank in busy))):
        states[rank] = f"running, {stack.summary()}"
    lines = [f"  {name_ranks(ranks)}: {state}" for state, ranks in group_by_value(states).items()]
    if len(lines) > _GROUPS_SHOWN:
        lines[_GROUPS_SHOWN:] = ["  … %tpu_stacks shows the rest"]
    return "\n".join(lines)


def _site(offer: Offer) -> str:
    return f"{offer.site[-1][0].strip('<>')}, line {offer.site[-1][1]}" if offer.site else "library code"


async def explain(task: Task, members: list[RankHandle]) -> str:
    now = time.monotonic()
    waiting = {rank for offers in task.agreement.rounds.values() for rank in offers} | task.replies.keys()
    busy = name_ranks(rank for rank in task.unfinished if rank not in waiting)
    if task.interrupted_at or task.diverged_at:
        headline = "Stopping at the next safe place. Interrupt again to stop waiting."
    elif task.uneven_since:
        headline = f"Waiting for {busy} ({now - task.uneven_since:.0f} s)."
    else:
        headline = f"No output or launch for {now - task.moved_at:.0f} s. If it hangs, interrupt, then %tpu_restart."
    return f"{headline}\n{await whereabouts(task, members)}"
