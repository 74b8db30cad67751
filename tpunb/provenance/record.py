"""What a run was, as its log has it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpunb.run_log.entries import Header


@dataclass(frozen=True)
class Commit:
    id: str | None  # None if git didn't say
    branch: str | None
    # The patch of each tracked file that differs from the commit; None where only its name is stored.
    uncommitted: Mapping[str, str | None] | None  # None if git didn't say
    base: str = "."  # where in the repository the names of the source begin


@dataclass(frozen=True)
class Provenance:
    """What a run was. Each part that it has no record of is None."""

    slice: str
    command: str | None = None
    program: str | None = None  # the script, or else "cell" or the function's name
    flags: Mapping[str, str] | None = None  # the script's, or the function's config
    options: Mapping[str, str] | None = None  # tpunb's own flags
    variables: Mapping[str, str] | None = None
    source: Mapping[str, str] | None = None  # the program's own comes first
    digests: Mapping[str, str] | None = None  # of the source that was too large to store, or [hidden]
    git: Commit | None = None  # None outside a repository too
    packages: Mapping[str, str] | None = None
    environment: Mapping[str, str] | None = None
    cuts: tuple[str, ...] = ()  # a sentence for each thing that was left out

    @classmethod
    def of(cls, header: Header, parts: Mapping[str, Any]) -> Provenance:
        """`parts` has the fields of the log's lines. A damaged one counts as missing."""
        where = ("simulated " if header["simulated"] else "") + header["slice"]
        if header["ranks"] != header.get("hosts", header["ranks"]):
            where += f", {header['ranks']} ranks"
        found: dict[str, Any] = {name: _text(parts.get(name)) for name in ("command", "program")}
        tables = "flags", "options", "variables", "source", "digests", "packages", "environment"
        found |= {name: _table(parts.get(name), str) for name in tables}
        if isinstance(git := parts.get("git"), dict):
            patches = _table(git.get("uncommitted"), (str, type(None)))
            found["git"] = Commit(
                _text(git.get("commit")), _text(git.get("branch")), patches, _text(git.get("base")) or "."
            )
        return cls(where, **found, cuts=tuple(map(str, parts.get("cuts", ()))))

    @property
    def is_known(self) -> bool:
        return self.command is not None

    def __repr__(self) -> str:
        return f"<Provenance: {self.command or 'unknown'}, on {self.slice}>"


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _table(value: Any, kind: Any) -> Any:
    return value if isinstance(value, dict) and all(isinstance(one, kind) for one in value.values()) else None
