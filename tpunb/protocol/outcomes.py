"""Why a request failed, in words."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from tpunb.guard.votes import Divergence, Offer
from tpunb.model.errors import DivergenceError, Interrupted, RemoteError, TpunbError
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_hosts, name_ranks
from tpunb.model.stacks import DeadThread
from tpunb.protocol.requests import Failure, Outcome

_DISTINCT_ERRORS_SHOWN = 8
_SAME_EVERYWHERE = (
    "Compute on all hosts, and keep only the use of the result to one:\n"
    "    s = x.sum()\n"
    "    if jax.process_index() == 0:\n"
    "        print(s)"
)
_REMEDIES = {
    "left": "Every host must launch it. If one ran out of data first, give all the same number of batches. "
    f"If it sits in a branch: {_SAME_EVERYWHERE[0].lower()}{_SAME_EVERYWHERE[1:]}",
    "absent": "It needs every host that holds a part of its arrays. Run it without --hosts, or work on this "
    "host's own part: x.addressable_shards[0].data.",
    "program": "They differ in their operations, shapes, shardings or baked-in constants. Pass values that "
    "differ by host as arrays, and give all hosts the same number of batches, of the same shape.",
    "line": "One host launched something that the others skipped, or one call is written in two branches. "
    + _SAME_EVERYWHERE,
    "cycle": "Launch programs on overlapping meshes in the same order on every host.",
}
_HEADLINES = {
    "left": "Some hosts left the cell while others were about to launch a program that needs them.",
    "absent": "A program needs hosts that this cell doesn't run on.",
    "program": "The hosts were about to launch different programs.",
    "line": "The hosts were about to launch the same program from different lines.",
    "cycle": "The hosts were waiting for each other, in a cycle.",
}


def error_for(outcome: Outcome, interrupted: bool, world_size: int) -> BaseException | None:
    """What the notebook should raise, if anything."""
    if outcome.error:
        return outcome.error
    failures = {rank: reply.failure for rank, reply in outcome.replies.items() if reply.failure}
    if not (failures or interrupted or outcome.divergence):
        return None
    notes = _donation_notes(failures)
    raised = {rank: f for rank, f in failures.items() if f.kind in ("error", "usage", "missing")}
    if interrupted:
        return Interrupted("\n".join([_stopped(outcome, world_size), *_tracebacks(raised), *notes]))
    if raised:
        footnote = _footnote(outcome.divergence, raised)
        message = "\n".join([*_tracebacks(raised), *footnote, *notes])
        if any(failure.kind == "error" for failure in raised.values()):
            first = raised[min(raised)].headline
            return RemoteError(f"{first}\n\n{message}", sorted(raised))
        if len(raised) == len(outcome.replies) and len({f.headline for f in raised.values()}) == 1:
            message = raised[min(raised)].headline.replace("defined there", "defined on the hosts")
        return RemoteError(message, sorted(raised))
    if outcome.divergence:
        report = _divergence(outcome, outcome.divergence, world_size)
        return DivergenceError("\n".join([report, *notes]), sorted(outcome.divergence.offers))
    return TpunbError("\n".join([f"Stopped from elsewhere. {_stopped(outcome, world_size)}", *notes]))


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
    return (
        f"Stopped waiting, but not all hosts have stopped:\n{places}\n"
        "They will when they next return to Python, and later cells wait for that. %tpu_stacks shows where they "
        "are. If they are stuck, %tpu_restart recovers the slice, without its variables."
    )


def _tracebacks(raised: dict[int, Failure]) -> list[str]:
    groups = list(group_by_value({r: f.traceback or f.headline for r, f in raised.items()}).items())
    shown = [
        f"[{name_ranks(ranks)}] {text}" if position < _DISTINCT_ERRORS_SHOWN else
        f"[{name_ranks(ranks)}] {raised[ranks[0]].headline}"
        for position, (text, ranks) in enumerate(groups)
    ]  # fmt: skip
    return ["\n\n".join(shown)] if shown else []


def _footnote(divergence: Divergence | None, raised: dict[int, Failure]) -> list[str]:
    waiting = {rank: offer for rank, offer in divergence.offers.items() if rank not in raised} if divergence else {}
    return [
        f"\n({name_ranks(ranks).capitalize()} stopped before {what}, which can't run without all its hosts. "
        "Nothing was launched.)"
        for what, ranks in group_by_value({rank: _at(offer) for rank, offer in waiting.items()}).items()
    ]


def _at(offer: Offer) -> str:
    return f"{offer.what} at line {offer.site[0][1]}" if offer.site else offer.what


def _where(failure: Failure | None, offer: Offer | None = None) -> list[str]:
    if failure and failure.places:
        return [str(dataclasses.replace(place, file=place.file.rpartition("/")[2])) for place in failure.places[-4:]]
    return [f"{file.strip('<>')}, line {line}" for file, line in offer.site[-4:]] if offer else []


def _divergence(outcome: Outcome, divergence: Divergence, world_size: int) -> str:
    variants: dict[str, list[object]] = {}
    for _, offer in sorted(divergence.offers.items()):
        if offer.identity not in variants.setdefault(offer.what, []):
            variants[offer.what].append(offer.identity)
    states = {}
    for rank in range(world_size):
        reply = outcome.replies.get(rank)
        failure = reply.failure if reply else None
        if offered := divergence.offers.get(rank):
            alike = variants[offered.what]
            variant = f" (variant {alike.index(offered.identity) + 1})" if len(alike) > 1 else ""
            lines = [f"about to run {offered.what}{variant}", *_where(failure, offered)]
        elif failure:
            lines = ["still busy, and was stopped", *_where(failure)]
        else:
            lines = ["finished the cell" if reply else "not running this cell"]
        states[rank] = "\n      ".join(lines)
    rows = [f"  {name_ranks(ranks)}: {state}" for state, ranks in group_by_value(states).items()]
    if len(rows) > _DISTINCT_ERRORS_SHOWN:
        rows[_DISTINCT_ERRORS_SHOWN:] = [f"  … and {len(rows) - _DISTINCT_ERRORS_SHOWN} more"]
    return "\n".join(
        [
            f"{_HEADLINES[divergence.reason]} Nothing was launched.\n",
            *rows,
            f"\n{_REMEDIES[divergence.reason]}",
            "If you know that the program is right, run the cell with %%tpu --no-guard.",
        ]
    )


def _stopped(outcome: Outcome, world_size: int) -> str:
    if not outcome.replies:
        return "Cancelled before it started."
    states = {}
    for rank, reply in outcome.replies.items():
        if reply.failure is None:
            states[rank] = "had already finished"
        elif reply.failure.kind in ("interrupted", "refused"):
            places = _where(reply.failure)
            states[rank] = "stopped at " + "\n    called from ".join(reversed(places)) if places else (
                "stopped between two statements"
            )  # fmt: skip
    groups = group_by_value(states)
    return "\n".join(
        f"{'All hosts' if len(ranks) == world_size else name_ranks(ranks).capitalize()} {state}"
        for state, ranks in groups.items()
    )


def _donation_notes(failures: dict[int, Failure]) -> list[str]:
    notes = []
    for name, latest in dict.fromkeys(pair for failure in failures.values() for pair in failure.donated):
        note = f"\n`{name}` holds a buffer that was donated to a call."
        if latest:
            note += f" A live value of the same shape was kept. To take it, run:\n    %tpu {name} = {latest}"
        notes.append(note)
    return notes
