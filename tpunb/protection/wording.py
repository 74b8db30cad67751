"""What users are told about copies in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tpunb.model.units import format_duration, list_some
from tpunb.protection.catalog import Catalog, Copy
from tpunb.protection.variables import Restored


def _quoted(names: Sequence[str]) -> str:
    return list_some([f"`{name}`" for name in names], 8)


def age(seconds: float) -> str:
    return format_duration(seconds) if seconds >= 60 else f"{max(1, round(seconds))} s"


def _about(copy: Copy | Restored) -> str:
    step = "" if copy.step is None else f", from step {copy.step:,}"
    return f"`{copy.name}` ({age(copy.seconds_old)} old{step}{', with NaNs' * copy.has_nan})"


def reasons(problems: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each distinct problem, after the names that have it."""
    names: dict[str, list[str]] = {}
    for name, problem in problems.items():
        names.setdefault(problem, []).append(name)
    return [(_quoted(same), problem) for problem, same in names.items()]


def not_copied(problems: Mapping[str, str]) -> str:
    lines = [f"No new copy was made of {names}, as {problem}." for names, problem in reasons(problems)]
    return " ".join([*lines, "The earlier copies are kept, and %tpu_undo goes back to them."]) if lines else ""


def restored(found: Sequence[Restored], protected: Sequence[str] = ()) -> str:
    """What a restart has brought back, of the variables that are `protected`."""
    lines = []
    if good := [one for one in found if not one.problem]:
        lines.append(f"Restored {list_some(list(map(_about, good)), 8)} from the hosts' memory.")
    for one in found:
        if one.problem:
            lines.append(
                f"`{one.name}` is not restored, as {one.problem.rstrip('.')}. Its copy is kept: %tpu_undo {one.name} "
                "tries again."
            )
    if lost := [name for name in protected if all(one.name != name for one in found)]:
        lines.append(f"There is no copy of {_quoted(lost)}: copies in memory are lost with the hosts' machines.")
    return "\n".join(lines)


def after_loss(catalog: Catalog) -> str:
    """What a restart would bring back, for the error about a lost worker."""
    lines = []
    if copies := list(filter(None, map(catalog.newest, catalog.protected))):
        lines.append(f"The restart will bring back {list_some(list(map(_about, copies)), 8)}.")
    if lost := [name for name in catalog.protected if not catalog.newest(name)]:
        lines.append(f"It can't bring back {_quoted(lost)}: copies in memory are lost with the hosts' machines.")
    for directory in dict.fromkeys(copy.name for copy in catalog.copies if copy.is_checkpoint):
        step = next(copy.step for copy in catalog.copies if copy.name == directory)
        lines.append(
            f"The hosts' memory has step {step:,} of the checkpoints in {directory}, which `restore` will take."
        )
    return "\n".join(lines)


def not_pushed_again(names: Sequence[str], cause: str) -> str:
    return f"Push {_quoted(names)} again, as the replay could not: {cause}"
