"""Compares what the hosts know of their arrays' origins, and puts a difference into words.

A host describes an array in a `Mark`. Marks travel only when a vote was refused or a value leaves the slice.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tpunb.guard.origins import Inputs, Kind, Maker, Origin, combine, is_balanced
from tpunb.guard.votes import Group
from tpunb.model.grouping import group_by_value
from tpunb.model.hosts import name_ranks
from tpunb.model.stacks import Site
from tpunb.process import frames

_GROUPS_SHOWN = 4
_LINES_SHOWN = 3
_SAME_ARRAY = (
    "Every host must use the same array here, or the result would mix parts of different arrays. Choose the array "
    "without looking at the host's number, and build arrays on the same lines and in the same order on all hosts."
)
_SAME_REPLICAS = (
    "JAX takes such a value to be the same on all hosts, so the result would mix different ones. Give all hosts one "
    "value, for example with tpunb.broadcast(value). For random numbers that differ by host, use one key on all hosts "
    "and draw a sharded array. For data that differs by host, build an array that is sharded over the hosts.\n"
    "If the difference is meant, run the cell with %%tpu --trust-replicas."
)
_MADE = {Kind.VALUE: "the value {}", Kind.BUILT: "a {} built from the hosts' data", Kind.COMPUTED: "the result of {}"}

Lines = tuple[str, ...]  # the user's lines that led to a call, the outermost first, each with its code


@dataclass(frozen=True)
class History:
    """A maker, as a message shows it."""

    kind: Kind
    what: str
    lines: Lines


_OWN_HISTORY = History(Kind.VALUE, "a value that spans no other host", ())


@dataclass(frozen=True)
class Mark:
    label: str  # the name of an argument or of a variable, or an expression with a path
    group: Group  # the ranks that hold a part of the array
    inputs: Inputs
    history: History
    position: int = 0  # among its maker's outputs


class Marker:
    """Makes marks on a host. The arrays of one maker share one history, so that it is pickled only once."""

    def __init__(self, trusts_replicas: bool = False) -> None:
        self._trusts_replicas = trusts_replicas
        self._histories: dict[Maker, History] = {}
        self._lines = functools.cache(_lines)  # a loop makes many arrays on one line

    def mark(self, label: str, group: Group, *origins: Origin) -> Mark:
        """One mark for some arrays. It has the history of the newest."""
        inputs = combine(origins)
        if self._trusts_replicas:
            inputs = Inputs(inputs.name)
        maker, position = max(origins, key=lambda origin: origin[0].serial)
        if maker not in self._histories:
            self._histories[maker] = History(maker.kind, maker.what, self._lines(maker.site))
        return Mark(label, group, inputs, self._histories[maker], position)


def own_mark(label: str) -> Mark:
    """For a value without arrays that span hosts. It differs from whatever others take this host to hold a part of."""
    return Mark(label, (), Inputs(-1), _OWN_HISTORY)


def _lines(site: Site) -> Lines:
    return tuple(frames.describe_line(file, line) for file, line in site[-_LINES_SHOWN:])


Marks = dict[int, Mark]  # what each rank has under one label


def collate(by_rank: Mapping[int, Iterable[Mark]]) -> list[Marks]:
    """Sorts the ranks' marks by what they describe. Arrays on meshes of different hosts are not compared."""
    collated: dict[tuple[str, Group], Marks] = {}
    for rank, marks in sorted(by_rank.items()):
        for mark in marks:
            collated.setdefault((mark.label, mark.group), {})[rank] = mark
    spanning = {key: marks for key, marks in collated.items() if key[1] != ()}
    for (label, group), held in spanning.items():
        held |= {rank: own for rank, own in collated.get((label, ()), {}).items() if group is None or rank in group}
    return list(spanning.values())


def differ(marks: Marks, world_size: int) -> bool:
    if len({(mark.inputs.name, mark.inputs.digest) for mark in marks.values()}) > 1:
        return True
    group = _any(marks).group
    has_all_holders = len(marks) == (world_size if group is None else len(group))
    return has_all_holders and not is_balanced(mark.inputs.balance for mark in marks.values())


def first_difference(by_rank: Mapping[int, Iterable[Mark]], world_size: int) -> Marks | None:
    return next((marks for marks in collate(by_rank) if differ(marks, world_size)), None)


def are_different_arrays(marks: Marks) -> bool:
    """Whether the hosts hold arrays that were made in different ways, and not one array made from different values."""
    return len({(mark.inputs.name, mark.history.lines) for mark in marks.values()}) > 1


def describe(subject: str, marks: Marks, consequence: str, names: Mapping[int, str] | None = None) -> str:
    """The message for marks that differ.

    `subject` names the array, and `consequence` says what was refused. `names` has each rank's variable for its array.
    """
    kinds = {mark.history.kind for mark in marks.values()}
    if kinds == {Kind.VALUE}:
        headline = describe_values(subject, {rank: mark.history.what for rank, mark in marks.items()})
        return f"{headline}\n{consequence}\n\n{_SAME_REPLICAS}"
    if are_different_arrays(marks):
        headline, remedy = f"{subject} is not the same array on all hosts{_who_has(names or {})}.", _SAME_ARRAY
    elif kinds == {Kind.BUILT}:
        headline, remedy = f"{subject} has replicas that differ between hosts.", _SAME_REPLICAS
    else:
        headline, remedy = f"{subject} was computed from values that differ between hosts.", _SAME_REPLICAS
    return "\n".join([f"{headline}\n{consequence}\n", *list_makers(marks), f"\n{remedy}"])


def _who_has(names: Mapping[int, str]) -> str:
    groups = [
        f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} {f'`{name}`' if name else 'another'}"
        for name, ranks in group_by_value(names).items()
    ]
    return f": {', '.join(groups)}" if 1 < len(groups) <= _GROUPS_SHOWN else ""


def list_makers(marks: Marks) -> list[str]:
    """A paragraph for each group of hosts, with the lines that made its array."""
    versions = group_by_value({rank: (mark.history.lines, mark.inputs.name) for rank, mark in marks.items()})
    shown = [(marks[ranks[0]], ranks) for ranks in list(versions.values())[:_GROUPS_SHOWN]]
    texts = []
    for mark, _ in shown:
        history = mark.history
        if history == _OWN_HISTORY:
            made = history.what
        elif any(other.history == history and other.position != mark.position for other, _ in shown):
            made = f"result {mark.position + 1} of {history.what}"
        else:
            made = _MADE[history.kind].format(history.what)
        texts.append("\n      ".join([made, *history.lines]))
    rows = [f"  {name_ranks(ranks)}: {text}" for text, (_, ranks) in zip(texts, shown)]
    if len(versions) > _GROUPS_SHOWN:
        rows.append(f"  … and {len(versions) - _GROUPS_SHOWN} more")
    if len(set(texts)) < len(texts):
        rows.append("  The lines are the same, but they have made more than one array.")
    return rows


def describe_values(subject: str, values: Mapping[int, str]) -> str:
    """Says which hosts have which value, for values that are known to differ."""
    groups = [f"{value} on {name_ranks(ranks)}" for value, ranks in group_by_value(values).items()]
    if len(groups) == 1:
        return f"{subject} holds different numbers on different hosts."
    if len(groups) > _GROUPS_SHOWN:
        groups[_GROUPS_SHOWN - 1 :] = [f"{len(groups) - _GROUPS_SHOWN + 1} other values elsewhere"]
    return f"{subject} is {', '.join(groups[:-1])} and {groups[-1]}."


def _any(marks: Marks) -> Mark:
    return next(iter(marks.values()))
