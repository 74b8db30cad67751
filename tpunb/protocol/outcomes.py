"""Why a request failed, in words."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tpunb.guard.reports import Clues, Departure, describe_bystanders, describe_divergence
from tpunb.model.errors import DivergenceError, HostLostError, Interrupted, RemoteError, TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_hosts, name_ranks
from tpunb.model.stacks import DeadThread
from tpunb.protocol.requests import Failure, FailureKind, Outcome, Reply
from tpunb.protocol.torn import describe_torn

WHILE_PAUSED = "While it is paused, cells and views see its variables. %tpu_resume goes on, and %tpu_stop ends it."
_DISTINCT_ERRORS_SHOWN = 8


def error_for(outcome: Outcome, interrupted: bool, world_size: int) -> BaseException | None:
    """What the notebook should raise for a request's outcome, if anything.

    `interrupted` says whether the user pressed Ctrl-C in this notebook.
    """
    failures = outcome.failures
    raised = _own_errors(outcome)
    if isinstance(outcome.error, HostLostError) and raised:
        earlier = ["\nBefore that, the cell had already failed:", *_tracebacks(raised)]
        return HostLostError("\n".join([str(outcome.error), *earlier]), outcome.error.ranks)
    if outcome.error:
        return outcome.error
    if not (failures or interrupted or outcome.divergence or outcome.mixture):
        return None

    def with_notes(*parts: str) -> str:
        return "\n".join([describe_torn(outcome.torn, "\n".join(parts)), *_notes_on_weights(failures)])

    if interrupted:
        return Interrupted(with_notes(_stopped(outcome, world_size), *_tracebacks(raised)))
    if raised:
        return RemoteError(with_notes(_describe_errors(outcome, raised)), sorted(raised))
    if outcome.divergence:
        departures = {rank: _departure(reply) for rank, reply in outcome.replies.items()}
        report = describe_divergence(outcome.divergence, departures, world_size)
        return DivergenceError(with_notes(report), sorted(outcome.divergence.proposals))
    if outcome.mixture:
        return DivergenceError(with_notes(outcome.mixture), sorted(outcome.replies))
    return TpunbError(with_notes(f"Stopped from elsewhere. {_stopped(outcome, world_size)}"))


def _departure(reply: Reply) -> Departure:
    clues = reply.failure.clues if reply.failure else Clues()
    return Departure(bool(reply.failure), _where(reply.failure), reply.refused_arguments, clues)


def _own_errors(outcome: Outcome) -> dict[int, Failure]:
    """The errors that the ranks raised by themselves, also those that they were handling when they were stopped."""
    raised = {rank: failure for rank, failure in outcome.failures.items() if not failure.was_stopped}
    earlier = {rank: failure.earlier for rank, failure in outcome.failures.items() if failure.earlier}
    # An error that all ranks were handling alike is not what set them apart.
    if len(earlier) == len(outcome.replies) and len(set(earlier.values())) == 1:
        return raised
    return raised | earlier


def _describe_errors(outcome: Outcome, raised: dict[int, Failure]) -> str:
    footnotes = describe_bystanders(outcome.divergence, set(raised)) if outcome.divergence else []
    message, headline = "\n".join([*_tracebacks(raised), *footnotes]), raised[min(raised)].headline
    if any(failure.kind is FailureKind.ERROR for failure in raised.values()):
        message = f"{headline}\n\n{message}"
    elif len(raised) == len(outcome.replies) and all(failure.headline == headline for failure in raised.values()):
        # Every rank has the same complaint, so no ranks are named, and "there" in `OpContext.evaluate`'s has no
        # meaning.
        message = headline.replace("defined there", "defined on the hosts")
    return message


def describe_dead_threads(by_rank: Mapping[int, Iterable[DeadThread]], rank_noun: str) -> str:
    """A warning that names each thread and error once, with its ranks. It is empty if no thread died."""
    ranks: dict[DeadThread, list[int]] = {}
    for rank, deaths in sorted(by_rank.items()):
        for death in deaths:
            ranks.setdefault(death, []).append(rank)
    lines = [
        f"The thread {death.name!r} died on {name_hosts(where, rank_noun)}: {death.error}"
        for death, where in ranks.items()
    ]
    if len(lines) > _DISTINCT_ERRORS_SHOWN:
        lines[_DISTINCT_ERRORS_SHOWN:] = [f"… and {len(lines) - _DISTINCT_ERRORS_SHOWN} more."]
    advice = "A thread that dies leaves its work undone, so check the results. %tpu_logs has the traceback."
    return "\n".join([*lines, advice]) if lines else ""


def still_running(places: str) -> str:
    """The message for a second Ctrl-C. `places` says where the hosts are."""
    return (
        f"Stopped waiting, but not all hosts have stopped:\n{places}\n"
        "They will when they next return to Python, and later cells wait for that. %tpu_stacks shows where they "
        "are. If they are stuck, %tpu_restart recovers the slice, without its variables."
    )


def _tracebacks(raised: dict[int, Failure]) -> list[str]:
    """A paragraph with each distinct error. Beyond the first few, they have only their headlines."""
    groups = group_by_value({rank: failure.traceback or failure.headline for rank, failure in raised.items()})
    shown = []
    for position, (text, ranks) in enumerate(groups.items()):
        shown.append(
            f"[{name_ranks(ranks)}] {text if position < _DISTINCT_ERRORS_SHOWN else raised[ranks[0]].headline}"
        )
    return ["\n\n".join(shown)] if shown else []


def _where(failure: Failure | None) -> list[str]:
    """The innermost lines of the user's code at a failure."""
    places = failure.places[-4:] if failure else ()
    return [str(place.in_short) for place in places]


def _stopped(outcome: Outcome, world_size: int) -> str:
    """Says where an interrupt has left each rank."""
    if not outcome.replies:
        return "Cancelled before it started."
    states = {}
    for rank, reply in outcome.replies.items():
        if reply.failure is None:
            states[rank] = "had already finished"
        elif reply.failure.was_stopped and (places := _where(reply.failure)):
            states[rank] = "stopped at " + "\n    called from ".join(reversed(places))
        elif reply.failure.was_stopped:
            states[rank] = "stopped between two statements"
    return "\n".join(
        f"{'All hosts' if len(ranks) == world_size else name_ranks(ranks).capitalize()} {state}"
        for state, ranks in group_by_value(states).items()
    )


def _notes_on_weights(failures: dict[int, Failure]) -> list[str]:
    notes = []
    for name, latest in dict.fromkeys(pair for failure in failures.values() for pair in failure.donated):
        note = f"\n`{name}` holds a buffer that was donated to a call."
        if latest:
            note += f" A live value of the same shape was kept. To take it, run:\n    %tpu {name} = {latest}"
        notes.append(note)
    weights = next((failure.weights for _, failure in sorted(failures.items()) if failure.weights), "")
    return [f"\n{weights}", *notes] if weights else notes
