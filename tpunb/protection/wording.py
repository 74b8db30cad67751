"""What users are told about copies in memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tpunb.model.units import format_duration, list_some
from tpunb.protection.catalog import Catalog, Copy, Protected
from tpunb.protection.series import SHARE_VARIABLE

_LOST = "copies in memory are lost with the hosts' machines"


def _quoted(names: Sequence[str]) -> str:
    return list_some([f"`{name}`" for name in names], 8)


def _titles(variables: Sequence[Protected]) -> str:
    return list_some([one.title for one in variables], 8)


def age(seconds: float) -> str:
    return format_duration(seconds) if seconds >= 60 else f"{max(1, round(seconds))} s"


def origin(copy: Copy) -> str:
    """The cell or the step that a copy's value is from."""
    if copy.step is None:
        return copy.source or "a run"
    return f"{copy.source}, at step {copy.step:,}" if copy.source else f"step {copy.step:,}"


def _about(copies: Sequence[Copy]) -> str:
    def about(copy: Copy) -> str:
        step = "" if copy.step is None else f", from step {copy.step:,}"
        return f"{copy.variable.title} ({age(copy.seconds_old)} old{step}{', with NaNs' * copy.has_nan})"

    return list_some(list(map(about, copies)), 8)


def _sources(copies: Sequence[Copy]) -> str:
    """Sentences, with a space before each, on the cells that their values are from."""
    groups: dict[str, list[Protected]] = {}
    for copy in copies:
        groups.setdefault(copy.source, []).append(copy.variable)
    if len(groups) == 1 and copies[0].source:
        return f" {'That value is' if len(copies) == 1 else 'Those values are'} from {copies[0].source}."
    named = [(same, source) for source, same in groups.items() if source][:8]
    return "".join(f" {_titles(same)} {'is' if len(same) == 1 else 'are'} from {source}." for same, source in named)


def _reasons(problems: Mapping[str, str], table: Mapping[str, Protected]) -> dict[str, list[Protected]]:
    found: dict[str, list[Protected]] = {}
    for key, problem in problems.items():
        found.setdefault(problem, []).append(table[key])
    return found


# When there is no copy.


def not_protected(problems: Mapping[str, str], table: Mapping[str, Protected]) -> str:
    reasons = _reasons(problems, table).items()
    return "\n".join(f"Can't protect {_titles(same)}, as {why}. {_remedy(why)}" for why, same in reasons)


def _remedy(problem: str) -> str:
    if "free memory" in problem:
        return (
            f"The copies that exist are kept. Drop some with %tpu_protect --off, or set {SHARE_VARIABLE} on the hosts."
        )
    if "pickled" in problem:
        return "Keep that part in another variable, which a setup cell makes."
    return "Give it a whole value in a %%tpu cell first."


def not_copied(problems: Mapping[str, str], table: Mapping[str, Protected]) -> str:
    lines = [f"No new copy was made of {_titles(same)}, as {why}." for why, same in _reasons(problems, table).items()]
    names = " ".join(table[key].name for key in problems)
    return " ".join([*lines, f"The earlier copies are kept, and %tpu_undo {names} goes back to them."]) if lines else ""


def not_followed(variable: Protected, where: str) -> str:
    return (
        f"The weights in {where} have no copies, as tpunb doesn't see them become the protected {variable.title}. "
        "To protect them, run %tpu_pause, %tpu_protect with their name there, and %tpu_resume."
    )


def protected_too(variable: Protected, namesake: Protected) -> str:
    return f"Until the run ends, {variable.title} is copied too, as another variable than the cells' {namesake.title}."


def not_returned(variable: Protected, where: str) -> str:
    return (
        f"{variable.title} was not assigned, as {where} didn't return. %tpu_undo {variable.name} gives it the newest "
        "value from there."
    )


def not_restored_yet(variable: Protected) -> str:
    return f"{variable.title} was not restored after the restart. Its copy is kept: %tpu_undo {variable.name} takes it."


def has_no_copies(name: str, table: Mapping[str, Protected]) -> str:
    others = f"Those that are: {_titles(list(table.values()))}." if table else "None is."
    return f"`{name}` is not protected, so it has no copies. {others} %tpu_protect {name} starts that."


def is_namesake(name: str, protected: Protected) -> str:
    whose = protected.title if protected.scope else f"the cells' {protected.title}"
    return (
        f"The paused code's `{name}` is not protected, so it has no copies. It is another variable than {whose}. "
        f"%tpu_protect {name} protects it too."
    )


def nothing_to_undo(is_any_protected: bool, replaced: Sequence[str]) -> str:
    text = (
        "No protected variable has had another value, so there is nothing to undo."
        if is_any_protected
        else "No variable is protected, so there is nothing to undo. %tpu_protect VAR keeps copies of one."
    )
    return text + (f" To bring back {_quoted(replaced)}, which a script has replaced, give the name." * bool(replaced))


def lost(variables: Sequence[Protected]) -> str:
    return f"There is no copy of {_titles(variables)}: {_LOST}." if variables else ""


# When a copy is used.


def restored(good: Sequence[tuple[Copy, Protected]], problems: Mapping[Protected, str]) -> str:
    """Each copy comes with the variable that has got its value."""
    copies = [copy for copy, _ in good]
    lines = [f"Restored {_about(copies)} from the hosts' memory.{_sources(copies)}"] if good else []
    for copy, variable in good:
        if copy.variable.title != variable.title:
            lines.append(f"{copy.variable.title} is now the cells' variable {variable.title}.")
    for variable, problem in problems.items():
        lines.append(
            f"{variable.title} is not restored, as {problem.rstrip('.')}. Its copy is kept: %tpu_undo {variable.name} "
            "tries again."
        )
    return "\n".join(lines)


def next_undo(previous: Sequence[Copy]) -> str:
    if not previous:
        return ""
    origins = list_some(list(dict.fromkeys(map(origin, previous))))
    return f"Another %tpu_undo {' '.join(one.name for one in previous)} goes to the value from {origins}."


def after_loss(catalog: Catalog) -> str:
    """What a restart would bring back, for the error about a lost worker."""
    lines = []
    if copies := list(filter(None, map(catalog.newest, catalog.protected))):
        lines.append(f"The restart will bring back {_about(copies)}.{_sources(copies)}")
    if missing := [one for one in catalog.protected if not catalog.newest(one)]:
        lines.append(f"It can't bring back {_titles(missing)}: {_LOST}.")
    for directory in dict.fromkeys(copy.name for copy in catalog.copies if copy.is_checkpoint):
        step = next(copy.step for copy in catalog.copies if copy.name == directory)
        lines.append(
            f"The hosts' memory has step {step:,} of the checkpoints in {directory}, which `restore` will take."
        )
    return "\n".join(lines)


def not_pushed_again(names: Sequence[str], cause: str) -> str:
    return f"Push {_quoted(names)} again, as the replay could not: {cause}"


def shared_parts(
    taken_back: Collection[tuple[str, str]], parted: Collection[tuple[str, str]], entries: Mapping[str, Protected]
) -> str:
    """Each pair has two keys, of which the first was restored."""
    sentences = (
        (taken_back, "{1} shares a part with {0}, which has gone back for both."),
        (parted, "{0} no longer shares a part with {1}, as their values of it differ."),
    )
    return "\n".join(
        text.format(*(entries[key].title for key in pair)) for pairs, text in sentences for pair in sorted(pairs)
    )
