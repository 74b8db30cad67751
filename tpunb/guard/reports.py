"""Puts a refusal into words."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from tpunb.guard import marks
from tpunb.guard.votes import Divergence, Launch, Proposal, Reason, Wait
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.model.units import count_of

_GROUPS_SHOWN = 8
_SAME_EVERYWHERE = (
    "on all hosts, and keep only the use of the result to one:\n"
    "    s = x.sum()\n"
    "    if tpunb.rank() == 0:\n"
    "        print(float(s) / 2)"
)
_HEADLINES = {
    Reason.LEFT: "Some hosts left the cell while others were about to launch a program that needs them.",
    Reason.ABSENT: "A program needs hosts that this cell doesn't run on.",
    Reason.PROGRAM: "The hosts were about to launch different programs.",
    Reason.LINE: "The hosts were about to launch the same program from different lines.",
    Reason.CYCLE: "The hosts were waiting for each other, in a cycle.",
    Reason.STEP: "The hosts were about to launch the same program in different steps of a loop.",
    Reason.ARGUMENTS: "The hosts were about to give different arguments to a program.",
    Reason.THREAD: "A thread was about to launch a program that no thread on some other host launches.",
}
_REMEDIES = {
    Reason.LEFT: "Every host must launch it. If one ran out of data first, give all the same number of batches. "
    f"If it sits in a branch: compute {_SAME_EVERYWHERE}",
    Reason.ABSENT: "It needs every host that holds a part of its arrays. Run it on all hosts, or work on this "
    "host's own part: np.asarray(x.addressable_data(0)).",
    Reason.PROGRAM: "They differ in their operations, shapes, shardings or baked-in constants. Pass values that "
    "differ by host as arrays, and give all hosts the same number of batches, of the same shape.",
    Reason.LINE: "One host launched something that the others skipped, or one call is written in two branches. "
    f"Compute {_SAME_EVERYWHERE}",
    Reason.CYCLE: "Launch programs on overlapping meshes in the same order on every host.",
    Reason.STEP: "Some host launched it more often than the others. In each step, make the same calls on all hosts.",
    Reason.ARGUMENTS: "Give it the same arrays and the same numbers on all hosts.",
    Reason.THREAD: "Threads may launch programs in any order, but every host must launch each of them, with the same "
    "arguments.",
}
_WAIT_HEADLINE = "Some hosts were about to wait for others that would never come."
_WAIT_REMEDY = (
    "Every host must make that call. Saving a checkpoint and reporting to Ray Train are such calls, so don't put them "
    "in a branch that only some hosts take."
)


@dataclass(frozen=True)
class Departure:
    """How a rank left a request in which the guard refused."""

    was_stopped: bool  # otherwise it ran to the end
    places: list[str]  # its innermost lines, if it was stopped
    arguments: tuple[marks.Mark, ...] = ()  # of the launch that it was refused


def describe_divergence(divergence: Divergence, departures: Mapping[int, Departure], world_size: int) -> str:
    """The message of a DivergenceError. `departures` has the ranks that ran the request."""
    if divergence.reason is Reason.ARGUMENTS and (report := _describe_arguments(divergence, departures, world_size)):
        return report
    variants: dict[str, list[Hashable]] = {}  # programs that differ may have the same description
    for _, proposal in sorted(divergence.proposals.items()):
        if proposal.identity not in variants.setdefault(proposal.what, []):
            variants[proposal.what].append(proposal.identity)
    states = {}
    for rank in range(world_size):
        state, *places = _describe_rank(divergence.proposals.get(rank), departures.get(rank), variants)
        if divergence.reason is Reason.STEP and rank in divergence.proposals:
            state += f", having begun {count_of(divergence.proposals[rank].steps_begun, 'step')} in this cell"
        states[rank] = "\n      ".join([state, *places])
    rows = [f"  {name_ranks(ranks)}: {state}" for state, ranks in group_by_value(states).items()]
    if len(rows) > _GROUPS_SHOWN:
        rows[_GROUPS_SHOWN:] = [f"  … and {len(rows) - _GROUPS_SHOWN} more"]
    headline, remedy = f"{_HEADLINES[divergence.reason]} Nothing was launched.", _REMEDIES[divergence.reason]
    if any(isinstance(proposal, Wait) for proposal in divergence.proposals.values()):
        headline, remedy = _WAIT_HEADLINE, _WAIT_REMEDY
    if divergence.reason not in (Reason.LEFT, Reason.ABSENT):  # without the guard, those would halt a slice
        remedy += "\nIf you know that the program is right, run the cell with %%tpu --no-guard."
    return "\n".join([f"{headline}\n", *rows, f"\n{remedy}"])


def _describe_arguments(divergence: Divergence, departures: Mapping[int, Departure], world_size: int) -> str | None:
    """Says which argument differs, and where it came from."""
    first = next(iter(divergence.proposals.values()))
    # A rank that came after the refusal may have proposed something else.
    ranks = [
        rank for rank, one in divergence.proposals.items() if (one.identity, one.site) == (first.identity, first.site)
    ]
    given = {rank: departures[rank].arguments for rank in ranks if rank in departures}
    if (differing := marks.first_difference(given, world_size)) is None:
        return None
    rank, mark = next(iter(differing.items()))
    places = departures[rank].places or _places(first)
    consequence = "\n      ".join(["So this call was not made:", *places])
    return marks.describe(f"The argument `{mark.label}` of {first.what}", differing, consequence)


def _places(proposal: Proposal) -> list[str]:
    return [f"{file.strip('<>')}, line {line}" for file, line in proposal.site[-4:]]


def _describe_rank(
    proposal: Proposal | None, departure: Departure | None, variants: dict[str, list[Hashable]]
) -> list[str]:
    if proposal:
        alike = variants[proposal.what]
        variant = f" (variant {alike.index(proposal.identity) + 1})" if len(alike) > 1 else ""
        return [
            f"about to {'wait for' if isinstance(proposal, Wait) else 'run'} {proposal.what}{variant}",
            *(departure.places if departure and departure.places else _places(proposal)),
        ]
    if departure is None:
        return ["not running this cell"]
    return ["still busy, and was stopped", *departure.places] if departure.was_stopped else ["finished the cell"]


def describe_bystanders(divergence: Divergence, raised: set[int]) -> list[str]:
    """Footnotes to an error, on the ranks that were refused only because others had raised it."""
    waiting = {rank: _at(proposal) for rank, proposal in divergence.proposals.items() if rank not in raised}
    was_launch = all(isinstance(divergence.proposals[rank], Launch) for rank in waiting)
    outcome = " Nothing was launched." if was_launch else ""
    return [
        f"\n({name_ranks(ranks).capitalize()} stopped before {what}, which needs all its hosts.{outcome})"
        for what, ranks in group_by_value(waiting).items()
    ]


def _at(proposal: Proposal) -> str:
    if not proposal.site:
        return proposal.what
    _, line_in_cell = proposal.site[0]
    return f"{proposal.what} at line {line_in_cell}"
