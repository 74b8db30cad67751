"""Puts a refusal into words."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from tpunb.guard.votes import Divergence, Proposal, Reason
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks

_GROUPS_SHOWN = 8
_SAME_EVERYWHERE = (
    "on all hosts, and keep only the use of the result to one:\n"
    "    s = x.sum()\n"
    "    if tpunb.rank() == 0:\n"
    "        print(s)"
)
_HEADLINES = {
    Reason.LEFT: "Some hosts left the cell while others were about to launch a program that needs them.",
    Reason.ABSENT: "A program needs hosts that this cell doesn't run on.",
    Reason.PROGRAM: "The hosts were about to launch different programs.",
    Reason.LINE: "The hosts were about to launch the same program from different lines.",
    Reason.CYCLE: "The hosts were waiting for each other, in a cycle.",
}
_REMEDIES = {
    Reason.LEFT: "Every host must launch it. If one ran out of data first, give all the same number of batches. "
    f"If it sits in a branch: compute {_SAME_EVERYWHERE}",
    Reason.ABSENT: "It needs every host that holds a part of its arrays. Run it without --hosts, or work on this "
    "host's own part: x.addressable_shards[0].data.",
    Reason.PROGRAM: "They differ in their operations, shapes, shardings or baked-in constants. Pass values that "
    "differ by host as arrays, and give all hosts the same number of batches, of the same shape.",
    Reason.LINE: "One host launched something that the others skipped, or one call is written in two branches. "
    f"Compute {_SAME_EVERYWHERE}",
    Reason.CYCLE: "Launch programs on overlapping meshes in the same order on every host.",
}


@dataclass(frozen=True)
class Departure:
    """How a rank left a request in which the guard refused."""

    was_stopped: bool  # otherwise it ran to the end
    places: list[str]  # its innermost lines, if it was stopped


def describe_divergence(divergence: Divergence, departures: Mapping[int, Departure], world_size: int) -> str:
    """The message of a DivergenceError. `departures` has the ranks that ran the request."""
    variants: dict[str, list[Hashable]] = {}  # programs that differ may have the same description
    for _, proposal in sorted(divergence.proposals.items()):
        if proposal.identity not in variants.setdefault(proposal.what, []):
            variants[proposal.what].append(proposal.identity)
    states = {
        rank: "\n      ".join(_describe_rank(divergence.proposals.get(rank), departures.get(rank), variants))
        for rank in range(world_size)
    }
    rows = [f"  {name_ranks(ranks)}: {state}" for state, ranks in group_by_value(states).items()]
    if len(rows) > _GROUPS_SHOWN:
        rows[_GROUPS_SHOWN:] = [f"  … and {len(rows) - _GROUPS_SHOWN} more"]
    return "\n".join(
        [
            f"{_HEADLINES[divergence.reason]} Nothing was launched.\n",
            *rows,
            f"\n{_REMEDIES[divergence.reason]}",
            "If you know that the program is right, run the cell with %%tpu --no-guard.",
        ]
    )


def _describe_rank(
    proposal: Proposal | None, departure: Departure | None, variants: dict[str, list[Hashable]]
) -> list[str]:
    if proposal:
        alike = variants[proposal.what]
        variant = f" (variant {alike.index(proposal.identity) + 1})" if len(alike) > 1 else ""
        from_vote = [f"{file.strip('<>')}, line {line}" for file, line in proposal.site[-4:]]
        return [
            f"about to run {proposal.what}{variant}",
            *(departure.places if departure and departure.places else from_vote),
        ]
    if departure is None:
        return ["not running this cell"]
    return ["still busy, and was stopped", *departure.places] if departure.was_stopped else ["finished the cell"]


def describe_bystanders(divergence: Divergence, raised: set[int]) -> list[str]:
    """Footnotes to an error, on the ranks that were refused only because others had raised it."""
    waiting = {rank: _at(proposal) for rank, proposal in divergence.proposals.items() if rank not in raised}
    return [
        f"\n({name_ranks(ranks).capitalize()} stopped before {what}, which can't run without all its hosts. "
        "Nothing was launched.)"
        for what, ranks in group_by_value(waiting).items()
    ]


def _at(proposal: Proposal) -> str:
    if not proposal.site:
        return proposal.what
    _, line_in_cell = proposal.site[0]
    return f"{proposal.what} at line {line_in_cell}"
