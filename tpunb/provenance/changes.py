"""What differed between two runs."""

from __future__ import annotations

import difflib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tpunb.process.redaction import HIDDEN
from tpunb.provenance import flags
from tpunb.provenance.record import Commit, Provenance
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
            found += _in_tables(kind, getattr(one, part) or {}, getattr(other, part) or {})
    code = lacking("source", "the code") or list(_in_source(one, other))
    tracked = list(_in_commits(one.git, other.git))
    # A file may be in both. Its source comes first, unless that was too large for a diff.
    code = [change for change in code if change.diff or not _is_among(change, tracked)]
    found += [*code, *(change for change in tracked if not _is_among(change, code))]
    if unknown := lacking("packages", "versions or start-up flags"):
        return found + slices + unknown
    found += _in_tables("package", one.packages or {}, other.packages or {})
    return [*found, *slices, *_in_tables("start-up flag", _startup_flags(one), _startup_flags(other))]


def _is_among(change: Change, others: list[Change]) -> bool:
    """Git names a file from the repository's root, and the source from the notebook's directory."""
    name = f"/{change.name.lstrip('./')}"
    names = (f"/{other.name.lstrip('./')}" for other in others if other.kind == change.kind == "code")
    return any(name.endswith(other) or other.endswith(name) for other in names)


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
                yield Change("code", name, sums[0] and f"digest {sums[0]}", sums[1] and f"digest {sums[1]}")
        elif before is None or after is None:
            yield Change("code", name, None if before is None else "used", None if after is None else "used")
        elif diff := _diff(before, after):
            yield Change("code", name, diff=diff)


@functools.lru_cache(maxsize=256)  # a live view asks twice a second
def _diff(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=1)
    return "\n".join(itertools.islice(lines, 2, None)) if before != after else ""


def _in_commits(one: Commit | None, other: Commit | None) -> Iterator[Change]:
    if any(commit and commit.id is None for commit in (one, other)):
        yield Change("unknown", "Git didn't tell the commit of both runs.")
    elif not (one and other and one.id == other.id):
        if one or other:
            before, after = (str(commit.id)[:12] if commit else None for commit in (one, other))
            yield Change("commit", "", before, after)
    elif one.uncommitted is None or other.uncommitted is None:
        yield Change("unknown", "Git didn't tell the uncommitted changes of both runs.")
    else:
        for name in {**one.uncommitted, **other.uncommitted}:
            before, after = one.uncommitted.get(name, ""), other.uncommitted.get(name, "")
            if before is not None and after is not None and (diff := _diff(*_patched(before, after))):
                yield Change("code", name, diff=diff)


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
