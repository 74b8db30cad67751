"""Says what a request that makes no progress is waiting for."""

from __future__ import annotations

import asyncio
import time

from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.scheduling.task import Task
from tpunb.guard.votes import Proposal
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.model.stacks import Stack
from tpunb.protocol.requests import FailureKind, Reply

# How long a request may be in each state before it gets a notice.
WAITING_SECONDS = 10.0  # some ranks wait for others
SILENT_SECONDS = 30.0
STOPPING_SECONDS = 1.0
_ASKED_SECONDS = 0.4  # for a pause or a stop
DIVERGED_SECONDS = 3.0
_LOOK_SECONDS = 1.0
_GROUPS_SHOWN = 8
_UNBREAKABLE = "A compiled program, such as a whole scan, can't be interrupted."


def _raised(reply: Reply) -> str | None:
    """The headline of the user's own error, if the rank ended with one."""
    return reply.failure.headline if reply.failure and reply.failure.kind is FailureKind.ERROR else None


def is_stalled(task: Task, now: float) -> bool:
    """Whether the task should have a notice. Call it regularly, as it also notes the task's progress."""
    decider = task.poll.decider
    if decider.agreed_rounds != task.agreed_rounds:
        task.agreed_rounds, task.moved_at, task.uneven_since = decider.agreed_rounds, now, None
    if not (task.replies or decider.waiting or decider.holding.has_breakpoint):
        task.uneven_since = None
    elif task.uneven_since is None:
        task.uneven_since = now
    return (
        any(map(_raised, task.replies.values()))
        or (task.waits_in_library and task.uneven_since is not None)
        or now - (task.interrupted_at or now) > STOPPING_SECONDS
        or now - (task.diverged_at or now) > DIVERGED_SECONDS
        or now - (task.uneven_since or now) > WAITING_SECONDS
        or now - task.moved_at > SILENT_SECONDS
    )


def should_look_for_library_waits(task: Task, now: float) -> bool:
    return now - (task.uneven_since or now) > _LOOK_SECONDS and now - task.looked_at > _LOOK_SECONDS


def should_look_for_delay(task: Task, now: float) -> bool:
    """Call it regularly, as it also notes when the user has asked for a pause or a stop."""
    if not (wish := _wish(task)) or not task.delay.startswith(wish):
        task.set_delay("")
    task.asked_at = (task.asked_at or now) if wish else None
    if task.delay or now - (task.asked_at or now) < _ASKED_SECONDS:
        return False
    task.asked_at = now
    return True


def _wish(task: Task) -> str:
    is_pausing = task.pause_wanted and not task.poll.decider.holding.held
    return "Stopping" if task.stop_wanted or task.interrupted_at else "Pausing" if is_pausing else ""


async def look_for_delay(task: Task, ranks: list[RankHandle]) -> None:
    backlog = (await ranks[min(task.unfinished)].stack()).backlog if task.unfinished else None
    if backlog and (backlog.seconds or _ASKED_SECONDS) >= _ASKED_SECONDS and _wish(task) and not task.is_finished:
        task.set_delay(f"{_wish(task)} must wait for the end of {backlog}. {_UNBREAKABLE}")


async def look_for_library_waits(task: Task, ranks: list[RankHandle]) -> None:
    """Notes whether a rank that others are ahead of is itself waiting for them, where the guard can't refuse."""
    busy = [rank for rank in task.unfinished if rank not in task.poll.decider.waiting][:_GROUPS_SHOWN]
    stacks = await asyncio.gather(*(ranks[rank].stack() for rank in busy))
    task.waits_in_library = any(map(_waits_in_library, stacks))


def _waits_in_library(stack: Stack) -> bool:
    threads = [stack.main, *(places for _, places in stack.threads)]
    return any(places[-1].function == "wait_for_other_hosts" for places in threads if places)


async def whereabouts(task: Task, ranks: list[RankHandle]) -> str:
    """One line for each group of hosts that are in the same place."""
    decider = task.poll.decider
    states = {
        rank: f"raised {_raised(reply)}" if _raised(reply) else "finished" for rank, reply in task.replies.items()
    }
    states |= {
        rank: f"waiting at {_site(proposal)} to run {proposal.what}" for rank, proposal in decider.waiting.items()
    }
    states |= dict.fromkeys(decider.paused, "ready to stop")
    states |= dict.fromkeys(decider.holding.offers, "ready to pause")
    busy = [rank for rank in task.unfinished if rank not in states]
    stacks = await asyncio.gather(*(ranks[rank].stack() for rank in busy))
    for rank, stack in zip(busy, stacks):
        doing = "waiting for other hosts at JAX's coordination service" if _waits_in_library(stack) else "running"
        doing = "waiting for the devices" if stack.backlog and doing == "running" else doing
        states[rank] = f"{doing}, {stack.summary()}"
    lines = [f"  {name_ranks(alike)}: {state}" for state, alike in group_by_value(states).items()]
    if len(lines) > _GROUPS_SHOWN:
        lines[_GROUPS_SHOWN:] = ["  … %tpu_stacks shows the rest"]
    return "\n".join(lines)


def _site(proposal: Proposal) -> str:
    if not proposal.site:
        return "library code"
    file, line = proposal.site[-1]
    return f"{file.strip('<>')}, line {line}"


async def explain(task: Task, ranks: list[RankHandle]) -> str:
    """The notice for a stalled task."""
    now = time.monotonic()
    backlog = (await ranks[min(task.unfinished)].stack()).backlog if task.unfinished else None
    if task.interrupted_at and backlog:
        headline = f"Stopping once the devices have finished {backlog}. Interrupt again to stop waiting."
        headline += "" if backlog.steps else f" {_UNBREAKABLE}"
    elif task.interrupted_at or task.diverged_at:
        headline = "Stopping at the next safe place. Interrupt again to stop waiting."
    elif task.uneven_since:
        awaited = set(task.unfinished) - task.poll.decider.waiting.keys() - task.poll.decider.holding.offers.keys()
        headline = f"Waiting for {name_ranks(awaited)} ({now - task.uneven_since:.0f} s)."
    else:
        quiet = now - task.moved_at
        left = f" The devices have yet to finish {backlog}." if backlog else ""
        headline = f"No output or launch for {quiet:.0f} s.{left} If it hangs, interrupt, then %tpu_restart."
    return f"{headline}\n{await whereabouts(task, ranks)}"
