"""Tells the user when a task has paused, and where."""

from __future__ import annotations

import asyncio

from tpunb.controller.scheduling.task import Task
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.output.records import Held, Paused

_GROUPS_SHOWN = 8


def note_place(task: Task, rank: int, held: Held) -> None:
    if held.serial == task.poll.decider.holding.serial:  # and not that of a hold which is over
        if held.serial != task.places_serial:
            task.places, task.places_serial, task.weights_note = {}, held.serial, ""
        task.places[rank], task.weights_note = held.where, task.weights_note or held.weights
        announce_if_paused(task)


def announce_if_paused(task: Task) -> None:
    holding = task.poll.decider.holding
    if not (task.pause_wanted and holding.held) or task.paused_cursor is not None:
        return
    if task.places_serial != holding.serial or len(task.places) < len(holding.held):
        return
    if explain := task.explain_pause:
        task.explain_pause = task.explanation = None
        asyncio.get_running_loop().call_soon(explain)
    if task.explanation is None:
        return
    places, task.explanation = "\n".join(filter(None, [_describe(task), task.weights_note, task.explanation])), ""
    task.journal.notice("")
    task.set_delay("")
    if not task.request.background:
        task.journal.add(None, [Paused(places)])
    task.paused_cursor = task.journal.end
    if task.on_pause:
        task.on_pause(places)


def lift(task: Task) -> None:
    """Takes back the wish for a pause, whether or not it has come about."""
    if task.paused_cursor is not None and task.on_pause:
        task.on_pause(None)
    task.pause_wanted, task.paused_cursor = False, None


def _describe(task: Task) -> str:
    states = {rank: f"at {where}" for rank, where in task.places.items()}
    states |= {rank: "after failing" if reply.failure else "at the end" for rank, reply in task.replies.items()}
    groups = group_by_value(dict(sorted(states.items())))
    if len(groups) == 1:
        return f"Paused {next(iter(groups))}"
    lines = [f"  {name_ranks(ranks)} {state}" for state, ranks in groups.items()]
    if len(lines) > _GROUPS_SHOWN:
        lines[_GROUPS_SHOWN:] = ["  … %tpu_stacks shows the rest"]
    return "\n".join(["Paused:", *lines])
