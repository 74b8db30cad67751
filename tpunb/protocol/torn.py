"""Variables that are *torn*: a request that failed on only some hosts has left different arrays under one name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tpunb.guard import marks
from tpunb.guard.marks import Mark, Marks

_VARIABLES_SHOWN = 3


@dataclass(frozen=True)
class Variable:
    mark: Mark  # of all its arrays together
    paths: int  # stands for where in the variable those arrays are
    is_involved: bool  # the failed request names it, or has made one of its arrays


@dataclass(frozen=True)
class Assignment:
    """A statement of an earlier cell."""

    code: str
    line: str  # its place and its first line, as marks show them
    assigned: frozenset[str]
    read: frozenset[str]


@dataclass(frozen=True)
class TornVariable:
    name: str
    versions: str  # says which hosts have the array from which line
    repair: str

    @property
    def headline(self) -> str:
        return f"`{self.name}` now differs between hosts. It can't go into a program, or be pulled, viewed or saved."


def describe_torn(variables: Sequence[TornVariable], report: str) -> str:
    """`report`, which explains an error, and then a note on each of the variables."""
    notes: list[str] = []
    for variable in variables[:_VARIABLES_SHOWN]:
        if variable.versions in report:  # this is the cause, so its repair replaces the report's general advice
            report = report[: report.index(variable.versions)] + variable.versions
            notes.insert(0, f"{variable.headline}\n{variable.repair}")
        else:
            notes.append(f"{variable.headline}\n{variable.versions}\n{variable.repair}")
    if rest := variables[_VARIABLES_SHOWN:]:
        notes.append(f"These variables differ between hosts too: {', '.join(variable.name for variable in rest)}.")
    return "\n\n".join([report, *notes])


class Census:
    """The variables of all ranks, compared."""

    def __init__(self, by_rank: Mapping[int, list[Variable]], world_size: int) -> None:
        self.torn: dict[str, Marks] = {}
        self._whole: dict[str, Marks] = {}
        self._paths: dict[str, set[int]] = {}
        involved = set()
        for variables in by_rank.values():
            for variable in variables:
                self._paths.setdefault(variable.mark.label, set()).add(variable.paths)
                if variable.is_involved:
                    involved.add(variable.mark.label)
        for held in marks.collate({rank: [one.mark for one in found] for rank, found in by_rank.items()}):
            name = next(iter(held.values())).label
            if not marks.differ(held, world_size):
                self._whole[name] = held
            # Where one line has made it from different values on purpose or by mistake, there is nothing to go back to.
            elif name in involved and len(self._paths[name]) == 1 and marks.are_different_arrays(held):
                self.torn[name] = held

    def describe(self, assignments: Mapping[int, list[Assignment]]) -> tuple[TornVariable, ...]:
        """`assignments` has the statements that each rank could run again."""
        first, *others = assignments.values()
        everywhere = [one for one in first if all(one in theirs for theirs in others)]
        return tuple(
            TornVariable(name, "\n".join(marks.list_makers(held)), self._repair(name, everywhere))
            for name, held in self.torn.items()
        )

    def _repair(self, name: str, assignments: list[Assignment]) -> str:
        held = self.torn[name]
        for other, theirs in reversed(self._whole.items()):
            is_alike = theirs.keys() == held.keys() and self._paths[other] == self._paths[name]
            if is_alike and any(theirs[rank].inputs == mark.inputs for rank, mark in held.items()):
                return f"All hosts have one of these values in `{other}`. To repair it, run:\n    %tpu {name} = {other}"
        for assignment in assignments:
            is_the_cause = all(assignment.line in mark.history.lines for mark in held.values())
            if name in assignment.assigned and assignment.read.isdisjoint(self.torn) and not is_the_cause:
                return f"To repair it, restore a checkpoint, or start it afresh:\n    %tpu {assignment.code}"
        return "To repair it, restore a checkpoint, or run the cell that first made it again."
