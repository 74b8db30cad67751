"""Puts a refusal into words."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tpunb.guard import marks
from tpunb.guard.votes import Divergence, Launch, Proposal, Reason, Wait
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.model.units import count_of

_GROUPS_SHOWN = 8
_VALUES_SHOWN = 3
_SAME_EVERYWHERE = (
    "on all hosts, and keep only the use of the result to one:\n"
    "    s = x.sum()\n"
    "    if tpunb.host_index() == 0:\n"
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
_CONSTANT_REMEDY = (
    "Every host must compile the same program, with the same constants and shapes. Give all hosts one value, for "
    "example with tpunb.broadcast(value). If it is meant to differ, pass it in an array that is sharded over the hosts."
)
_WAIT_HEADLINE = "Some hosts were about to wait for others that would never come."
_WAIT_REMEDY = (
    "Every host must make that call. Saving a checkpoint and reporting to Ray Train are such calls, so don't put them "
    "in a branch that only some hosts take."
)


class NamedValue(NamedTuple):
    name: str  # as a message has it, with its backticks
    text: str
    digest: int


class Clues(NamedTuple):
    """What a rank knows of a refused launch in the user's own terms."""

    holders: tuple[tuple[str, ...], ...] = ()  # the variables that have each argument; those of the call come first
    values: tuple[NamedValue, ...] = ()  # the numbers, texts and host's own arrays that the call may have used


@dataclass(frozen=True)
class Departure:
    """How a rank left a request in which the guard refused."""

    was_stopped: bool  # otherwise it ran to the end
    places: list[str]  # its innermost lines, if it was stopped
    arguments: tuple[marks.Mark, ...] = ()  # of the launch that it was refused
    clues: Clues = Clues()


def describe_divergence(divergence: Divergence, departures: Mapping[int, Departure], world_size: int) -> str:
    """The message of a DivergenceError. `departures` has the ranks that ran the request."""
    if divergence.reason is Reason.ARGUMENTS and (report := _describe_arguments(divergence, departures, world_size)):
        return report
    constants = _describe_constants(divergence, departures) if divergence.reason is Reason.PROGRAM else []
    variants: dict[str, list[Hashable]] = {}  # programs that differ may have the same description
    for _, proposal in sorted(divergence.proposals.items()):
        if proposal.identity not in variants.setdefault(proposal.what, []) and not constants:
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
    if constants:
        headline, remedy = "\n".join([headline, *constants]), _CONSTANT_REMEDY
    if any(isinstance(proposal, Wait) for proposal in divergence.proposals.values()):
        headline, remedy = _WAIT_HEADLINE, _WAIT_REMEDY
    if divergence.reason not in (Reason.LEFT, Reason.ABSENT):  # without the guard, those would halt a slice
        remedy += "\nIf you know that the program is right, run the cell with %%tpu --no-guard."
    return "\n".join([f"{headline}\n", *rows, f"\n{remedy}"])


def _values_by_name(ranks: Collection[int], departures: Mapping[int, Departure]) -> dict[str, dict[int, NamedValue]]:
    """The values that all of these ranks have."""
    found: dict[str, dict[int, NamedValue]] = {}
    for rank in ranks:
        for value in departures[rank].clues.values if rank in departures else ():
            found.setdefault(value.name, {})[rank] = value
    return {name: values for name, values in found.items() if len(values) == len(ranks)}


def _describe_constants(divergence: Divergence, departures: Mapping[int, Departure]) -> list[str]:
    """Names the values that differ wherever the programs do. Those that differ nowhere else are the likely cause."""
    programs = {rank: proposal.identity for rank, proposal in divergence.proposals.items()}
    if len(set(programs.values())) == 1 or len({proposal.site for proposal in divergence.proposals.values()}) > 1:
        return []
    suspects: dict[int, list[str]] = {}  # by how many different values they have
    for name, values in _values_by_name(programs, departures).items():
        count = len({value.digest for value in values.values()})
        if len({(value.digest, programs[rank]) for rank, value in values.items()}) == count:
            texts = {rank: value.text for rank, value in values.items()}
            told = marks.describe_values(name, texts) if all(texts.values()) else f"{name} differs between hosts."
            suspects.setdefault(count, []).append(told)
    return suspects[min(suspects)][:_VALUES_SHOWN] if suspects else []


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
    holders = {rank: _holders(departures[rank], one) for rank, one in differing.items()}
    common = [f"`{name}`" for name in holders[rank] if all(name in names for names in holders.values())]
    for name, values in _values_by_name(differing, departures).items():  # a number is known by its value
        if all(value.text == differing[rank].history.what for rank, value in values.items()):
            common += [name] if len({value.digest for value in values.values()}) > 1 else []
    argument = f"argument {mark.label}" if mark.label.isdigit() else f"the argument `{mark.label}`"
    if common and common[0] != f"`{mark.label}`":
        subject = f"{common[0]}, {argument} of {first.what},"
    else:
        subject = f"{argument[0].upper()}{argument[1:]} of {first.what}"
    others = {rank: [name for name in names if f"`{name}`" not in common] for rank, names in holders.items()}
    own = {rank: max(names, key=str.isidentifier, default="") for rank, names in others.items()}
    return marks.describe(subject, differing, consequence, own)


def _holders(departure: Departure, mark: marks.Mark) -> tuple[str, ...]:
    return next((names for one, names in zip(departure.arguments, departure.clues.holders) if one is mark), ())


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
