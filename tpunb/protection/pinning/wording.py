"""What users are told about the values of retries and replays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tpunb.model.units import list_some

LOST = "its copy was lost with the hosts' machines"
NOT_REPEATED = "the replay has not given it the same value again"
OUTSIDE_STEPS = "it was assigned outside a tpunb.steps loop, where a retry can't find the same moment"
DRAWN_FROM = "a cell may have drawn from it, which a retry can't repeat, so give such cells an iterator of their own"
NEVER_PINNED = "The retry is refused, as a host was lost before the run's values were copied. Start the run again."
NO_SETUP_CELLS = "There are no setup cells; mark one with %%tpu --setup."
LATER_SETUP = "Setup cells that ran after the start of the run are not replayed for its retry. Run them again."
MAKE_IN_SETUP = "Make such a value in a %%tpu --setup cell or in the run's own code, and start the run again."
PUT_IN_CODE = "Put the new value into the run's code, and start the run again."


def _listed(places: Iterable[object]) -> str:
    return list_some(list(map(str, places)), 8)


def _with_reasons(problems: Mapping[object, str]) -> str:
    return "; ".join(f"{place} ({why})" for place, why in sorted((str(one), why) for one, why in problems.items()))


def not_picklable(kind: str) -> str:
    return f"it is or holds a {kind}, which can't be copied, and it is not as a setup cell left it"


def not_rebuilt(error: Exception) -> str:
    return f"rebuilding it failed: {str(error)[:300] or type(error).__name__}"


def no_checkpoint(problem: str) -> str:
    return f"{problem}, and the run has restored no checkpoint in its place"


def refusal(problems: Mapping, remedy: str = MAKE_IN_SETUP, what: str = "") -> str:
    lacks = f"what {what}: " if what else ""
    return f"The retry is refused, as its numbers would differ without {lacks}{_with_reasons(problems)}. {remedy}"


def foreseen(problems: Mapping) -> list[str]:
    """A value with no problem is only too large to outlive the machines."""
    lines, remedy = [], "Make such a value in a %%tpu --setup cell, or in the run's own code."
    if bad := {place: why for place, why in problems.items() if why}:
        lines.append(f"A retry of this run would be refused, as it would lack {_with_reasons(bad)}. {remedy}")
    if large := sorted(problems.keys() - bad.keys()):
        lines.append(
            f"Only the hosts' memory can hold {_listed(large)}, so a retry would be refused after the loss of a "
            f"machine. {remedy}"
        )
    return lines


def unchecked(places: Iterable[object]) -> str:
    return (
        f"The retry began with NaNs in {_listed(places)}, as {LOST}. Its numbers are right only if your code has "
        "restored a checkpoint there."
    )


def assignment_in_the_way(problems: Mapping) -> str:
    return f"A retry of the run may now be refused, as it can't be given {_with_reasons(problems)}."


def given(places: Iterable[object], step: int, early: list) -> str:
    text = f"What you assigned to {_listed(places)} during the run is assigned again before step {step:,}."
    if early:
        text += f" You changed {_listed(early)} a little earlier, where no step began, so the numbers may differ."
    return text


def superseded(places: Iterable[object], step: int) -> str:
    return (
        f"What you assigned to {_listed(places)} before step {step:,} is not assigned again, as the run has resumed "
        "with a later value."
    )


def never_given(places: Iterable[object]) -> str:
    return f"The retry has ended before the step at which you assigned {_listed(places)}, so that was not repeated."


def back_at_earlier_values(names: Iterable[str]) -> str:
    return (
        f"The replay can't give the latest value of {_listed(f'`{name}`' for name in names)}, only an earlier one. "
        "%tpu_protect keeps the latest value of a variable."
    )
