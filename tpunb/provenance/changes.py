"""What differed between two runs."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tpunb.model.units import list_some
from tpunb.process.redaction import HIDDEN
from tpunb.provenance import diffs, flags
from tpunb.provenance.flags import MOST_SETTINGS
from tpunb.provenance.record import Provenance
from tpunb.provenance.sources import digest

_SETTINGS = {"flags": "flag", "options": "tpunb flag", "variables": "variable"}


@dataclass(frozen=True)
class Change:
    """`before` or `after` is None where that run lacks the thing. A change of code has a `diff` in their place."""

    kind: str
    name: str
    before: str | None = None
    after: str | None = None
    diff: str = ""

    def values(self) -> tuple[str, str]:
        def spell(value: str | None) -> str:
            return "absent" if value is None else value or "given"

        return spell(self.before), spell(self.after)

    def __repr__(self) -> str:
        if self.kind == "unknown":
            return f"unknown: {self.name}"
        return f"{self.kind} {self.name}".rstrip() + (
            f":\n{self.diff}" if self.diff else ": " + " → ".join(self.values())
        )


def between(one: Provenance, other: Provenance, names: tuple[str, str]) -> list[Change]:
    """What can't be known is a change of the kind `unknown`, so an empty list does mean that nothing differs."""
    pair = one, other

    def lacking(part: str, what: str) -> list[Change]:
        without = [name for name, run in zip(names, pair) if getattr(run, part) is None]
        verb = "has" if len(without) == 1 else "have"
        return [Change("unknown", f"{' and '.join(without)} {verb} no record of {what}.")] if without else []

    slices = list(_in_tables("slice", {"": one.slice}, {"": other.slice}))
    if unknown := lacking("command", "flags, code or versions"):
        return slices + unknown
    found = list(_in_tables("program", {"": one.program or ""}, {"": other.program or ""}))
    for part, kind in _SETTINGS.items():
        if part != "variables" or not lacking("source", ""):  # which are found together
            found += _in_settings(kind, getattr(one, part) or {}, getattr(other, part) or {})
    found += _in_code(one, other, lacking("source", "the code") or list(_in_source(one, other)))
    if hidden := _hidden_in_both(one, other):
        found.append(Change("unknown", f"What is hidden may differ: {list_some(hidden)}."))
    if unknown := lacking("packages", "versions or start-up flags"):
        return found + slices + unknown
    found += _in_tables("package", one.packages or {}, other.packages or {})
    return [*found, *slices, *_in_tables("start-up flag", _startup_flags(one), _startup_flags(other))]


def _hidden_in_both(one: Provenance, other: Provenance) -> list[str]:
    def hidden(run: Provenance) -> list[str]:
        patches = _apart_from_source(run, run.git.uncommitted or {}) if run.git else {}
        tables = run.flags, run.options, run.variables, run.source, run.digests, patches, _startup_flags(run)
        return [name for table in tables for name, text in (table or {}).items() if HIDDEN in (text or "")]

    in_other = set(hidden(other))
    return [name for name in dict.fromkeys(hidden(one)) if name in in_other]


def _in_git(run: Provenance, name: str) -> str:
    """Git names a file from the repository's root, and the source from the notebook's directory."""
    return posixpath.normpath(posixpath.join(run.git.base if run.git else "", name))


def _apart_from_source(run: Provenance, patches: Mapping[str, str | None]) -> dict[str, str | None]:
    stored = {_in_git(run, name) for name in {**(run.source or {}), **(run.digests or {})}}
    return {name: patch for name, patch in patches.items() if name not in stored}


def _in_code(one: Provenance, other: Provenance, in_source: list[Change]) -> list[Change]:
    """A file may be both source and tracked. Its source comes first, unless that was too large for a diff."""
    tracked = list(_in_commits(one, other))
    with_diff = {change.name for change in tracked if change.diff}
    code = [change for change in in_source if change.diff or _in_git(other, change.name) not in with_diff]
    told = {_in_git(other, change.name) for change in code}
    return code + [change for change in tracked if change.name not in told]


def _in_settings(kind: str, one: Mapping[str, str], other: Mapping[str, str]) -> list[Change]:
    """A name that a full table lacks may only have been cut from it."""
    full = [table for table in (one, other) if len(table) >= MOST_SETTINGS]
    changes = list(_in_tables(kind, one, other))
    sure = [change for change in changes if all(change.name in table for table in full)]
    unsure = [change.name for change in changes if change not in sure]
    return sure + [Change("unknown", f"Only one run has a record of {list_some(unsure)}.")] * bool(unsure)


def _in_tables(kind: str, one: Mapping[str, str], other: Mapping[str, str]) -> Iterator[Change]:
    return (
        Change(kind, name, one.get(name), other.get(name))
        for name in {**one, **other}
        if one.get(name) != other.get(name)
    )


def _startup_flags(run: Provenance) -> dict[str, str]:
    """A variable such as XLA_FLAGS is taken apart, so that the one flag that differs stands out."""
    found: dict[str, str] = {}
    for name, value in (run.environment or {}).items():
        if value.lstrip().startswith("--"):
            found |= {f"{name} {flag}": its for flag, its in flags.of_command_line(value.split()).items()}
        else:
            found[name] = value
    return found


def _in_source(one: Provenance, other: Provenance) -> Iterator[Change]:
    old, new = dict(one.source or {}), dict(other.source or {})
    if old and new and (first := next(iter(old))) not in new and (second := next(iter(new))) not in old:
        name = f"{first} → {second}"  # the programs themselves are compared, whatever their names
        old, new = {name: old.pop(first)} | old, {name: new.pop(second)} | new
    old_digests, new_digests = one.digests or {}, other.digests or {}
    for name in {**old, **new, **old_digests, **new_digests}:
        before, after = old.get(name), new.get(name)
        if name in old_digests or name in new_digests:
            sums = [
                digests.get(name) if text is None else digest(text.encode())
                for text, digests in ((before, old_digests), (after, new_digests))
            ]
            if HIDDEN in (before or after or ""):
                yield Change("unknown", f"{name} is stored for only one run.")
            elif sums[0] != sums[1]:
                before, after = (its and ("used" if its == HIDDEN else f"digest {its}") for its in sums)
                yield Change("code", name, before, after)
        elif before is None or after is None:
            yield Change("code", name, None if before is None else "used", None if after is None else "used")
        elif diff := diffs.unified(before, after):
            yield Change("code", name, diff=diff)


def _in_commits(run: Provenance, other_run: Provenance) -> Iterator[Change]:
    one, other = run.git, other_run.git
    if any(commit and commit.id is None for commit in (one, other)):
        yield Change("unknown", "Git didn't tell the commit of both runs.")
    elif not (one and other and one.id == other.id):
        if one or other:
            before, after = (str(commit.id)[:12] if commit else None for commit in (one, other))
            yield Change("commit", "", before, after)
    elif one.uncommitted is None or other.uncommitted is None:
        yield Change("unknown", "Git didn't tell the uncommitted changes of both runs.")
    else:
        unknown = {}
        for name in {**one.uncommitted, **other.uncommitted}:
            before, after = one.uncommitted.get(name, ""), other.uncommitted.get(name, "")
            if before is not None and after is not None and (diff := diffs.unified(*_patched(before, after))):
                yield Change("code", name, diff=diff)
            elif "" in (before, after):
                before, after = ("as committed" if patch == "" else "edited" for patch in (before, after))
                yield Change("code", name, before, after)
            elif None in (before, after):
                unknown[name] = ""
        if names := list(_apart_from_source(run, unknown) | _apart_from_source(other_run, unknown)):
            yield Change("unknown", f"Both runs have uncommitted changes that can't be compared: {list_some(names)}.")


def _patched(one: str, other: str) -> tuple[str, str]:
    """Two versions of a file, from their patches to one commit. A line that neither shows is only its number."""
    known: dict[int, str] = {}
    edits: tuple[dict[int, list[str]], ...] = {}, {}  # what takes the place of each line of the commit
    for patch, edit in zip((one, other), edits):
        number = 0
        for line in patch.split("\n"):
            if hunk := re.match(r"@@ -(\d+)(,0)?", line):
                number = int(hunk[1]) - (not hunk[2])
            elif line.startswith((" ", "-")):
                number += 1
                known[number], edit[number] = line[1:], [line[1:]] * (line[0] == " ")
            elif line.startswith("+"):
                edit.setdefault(number, [str(number)] * bool(number)).append(line[1:])
    numbers = range(max(known, default=0) + 1)
    first, second = (
        "\n".join(line for n in numbers for line in edit.get(n, [known.get(n, str(n))] * bool(n))) for edit in edits
    )
    return first, second
