"""Checks a request that all ranks have ended: whether its results may be joined, and which variables it has torn."""

from __future__ import annotations

import asyncio
import dataclasses
from typing import TypeVar

from tpunb.controller.fleet.rank_handle import RankHandle
from tpunb.controller.scheduling.task import Task
from tpunb.guard import marks
from tpunb.guard.ledger import Ledger
from tpunb.model.errors import TpunbError, UnequalLaunches
from tpunb.process.log import logger
from tpunb.protocol.hosts import FindAssignments, ReadVariables
from tpunb.protocol.requests import FailureKind, Outcome
from tpunb.protocol.torn import Census
from tpunb.transport.messages import Call

Result = TypeVar("Result")
_PATIENCE_SECONDS = 3.0  # an error must not wait long for its notes


def outcome_of(task: Task, world_size: int) -> Outcome:
    exposed = {rank: reply.exposed for rank, reply in task.replies.items() if reply.exposed}
    mixture = None
    if differing := marks.first_difference(exposed, world_size):
        label = next(iter(differing.values())).label
        subject = label if label.startswith("`") else label[0].upper() + label[1:]
        mixture = marks.describe(subject, differing, "So it has no single value to show or to pull.")
    replies = (
        {rank: dataclasses.replace(reply, exposed=()) for rank, reply in task.replies.items()} if exposed else None
    )
    return Outcome(replies or task.replies, task.poll.decider.divergence, mixture=mixture)


def compare_launches(task: Task, outcome: Outcome, ledger: Ledger) -> Outcome:
    """Holds simulated hosts to the rule of real chips."""
    launched = {rank: reply.launched for rank, reply in outcome.replies.items() if reply.launched}
    if not launched:
        return outcome
    replies = {rank: dataclasses.replace(reply, launched=()) for rank, reply in outcome.replies.items()}
    outcome, difference = dataclasses.replace(outcome, replies=replies), ledger.compare(task.request.id, launched)
    if difference is None:
        return outcome
    if difference.is_guarded:
        fault = "The guard should have prevented this. Please report it as a fault of tpunb's."
        return dataclasses.replace(outcome, error=UnequalLaunches(f"{difference.report}\n{fault}"))
    remedy = "Make the same calls on all hosts, or run the cell without --no-guard."
    return dataclasses.replace(outcome, warning=f"{difference.report}\n{remedy}")


def may_have_torn(outcome: Outcome) -> bool:
    """Whether the user's code was cut short, or has met a variable that an earlier failure tore."""
    is_cut_short = any(f.kind not in (FailureKind.USAGE, FailureKind.MISSING) for f in outcome.failures.values())
    return bool(is_cut_short or outcome.divergence or outcome.mixture)


async def note_torn_variables(task: Task, outcome: Outcome, ranks: list[RankHandle], cells: tuple[str, ...]) -> Outcome:
    """Adds a note on each variable that differs between the ranks, with a line that repairs it."""
    asked = {rank: ranks[rank] for rank in task.replies}
    code = " ".join([task.request.source or "", *_labels(task)])
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            census = Census(await _ask_all(asked, ReadVariables(task.request.id, code)), len(ranks))
            if not census.torn:
                return outcome
            assignments = await _ask_all(asked, FindAssignments(tuple(census.torn), cells))
    except (TimeoutError, ConnectionError, TpunbError) as error:  # a use of such a variable is still refused
        logger.warning("Can't compare the variables after %s: %r", task.title, error)
        return outcome
    return dataclasses.replace(outcome, torn=census.describe(assignments))


def _labels(task: Task) -> set[str]:
    """The expressions whose values the request was to show or pull."""
    return {mark.label for mark in task.replies[min(task.replies)].exposed}


async def _ask_all(ranks: dict[int, RankHandle], call: Call[Result]) -> dict[int, Result]:
    return dict(zip(ranks, await asyncio.gather(*(handle.ask(call) for handle in ranks.values()))))
