"""Decides which of a project's files are shipped to the hosts."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from tpunb.files import fetched
from tpunb.model.errors import TpunbError

MAX_ENTRIES = 50_000
_NEVER = {"__pycache__", "node_modules", "site-packages"}
Rules = tuple[tuple[str, GitIgnoreSpec], ...]  # each .gitignore with its directory, outermost first


# Files outside packages are sent if they are of these kinds, and small.
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".gin", ".toml", ".cfg", ".ini", ".conf")
TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")


class Kind(enum.Enum):
    """What an entry of a project is. The most important comes first."""

    NEEDED = enum.auto()  # a module, a file inside a package, or a file that the user has named
    CONFIG = enum.auto()
    DATA = enum.auto()
    OTHER = enum.auto()  # it is not sent
    IGNORED = enum.auto()  # a .gitignore lists it; it may be a directory
    FETCHED = enum.auto()  # it has come from the hosts; it may be a directory

    @property
    def is_sent(self) -> bool:
        return self in (Kind.NEEDED, Kind.CONFIG, Kind.DATA)


class Entry(NamedTuple):
    name: str
    path: str
    kind: Kind


class _Directory(NamedTuple):
    path: str
    name: str
    rules: Rules
    is_in_package: bool
    parents: tuple[str, ...]  # their real paths


class TooMuchToSync(TpunbError):
    pass


class Project:
    """A file or directory that was given to `sync`. The names of its files are relative to its parent directory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._specs: dict[bytes, GitIgnoreSpec] = {}

    def import_roots(self) -> list[str]:
        """Returns the directories to put on the hosts' `sys.path`, relative to the project's parent, which is ""."""
        is_working_directory = self.path == Path.cwd()
        if self.path.is_file() or (self.path / "__init__.py").exists():
            return ["", self.path.name] if is_working_directory else [""]
        inside = [self.path.name]
        if (self.path / "src").is_dir():
            inside.append(f"{self.path.name}/src")
        return inside if is_working_directory else [*inside, ""]

    def _rules_of(self, directory: Path | str) -> Rules:
        """Returns the rules of the directory's own .gitignore, or no rules if that can't be read."""
        try:
            data = Path(directory, ".gitignore").read_bytes()
        except OSError:
            return ()
        if data not in self._specs:
            encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            lines = data.decode(encoding, "replace").splitlines()
            self._specs[data] = GitIgnoreSpec.from_lines(filter(_is_pattern, lines))
        return ((os.path.join(directory, ""), self._specs[data]),)

    def _inherited_rules(self) -> Rules:
        """Returns the rules of the directories above the project, up to the root of its git repository."""
        repository = next((parent for parent in self.path.parents if (parent / ".git").exists()), None)
        if repository is None or (self.path / ".git").exists():
            return ()
        outer = [parent for parent in reversed(self.path.parents) if parent.is_relative_to(repository)]
        rules = sum(map(self._rules_of, outer), ())
        return () if _is_ignored(os.path.join(self.path, ""), rules) else rules  # it was asked for all the same

    def entries(self) -> Iterator[Entry]:
        """Yields the project's files. It passes over hidden ones, caches, notebooks and virtual environments."""
        if self.path.is_file():
            yield Entry(self.path.name, str(self.path), Kind.NEEDED)
            return
        pending = [_Directory(str(self.path), self.path.name, self._inherited_rules(), False, ())]
        count = 0
        record: dict[Path, fetched.Fetched] = {}
        while pending:
            directory, name, rules, in_package, parents = pending.pop()
            try:
                entries = {entry.name: entry for entry in os.scandir(directory)}
            except OSError:
                continue
            real = os.path.realpath(directory)
            is_environment = "pyvenv.cfg" in entries or "conda-meta" in entries
            if real in parents or is_environment:  # a link may lead back up
                continue
            if fetched.FOLDER_MARK in entries and parents:
                yield Entry(name, directory, Kind.FETCHED)
                continue
            count += len(entries)
            if count > MAX_ENTRIES:
                raise TooMuchToSync(
                    f"{self.path} has over {MAX_ENTRIES:,} files to look through before every cell. Name the "
                    "directories with your code, or list the others in .gitignore."
                )
            if ".gitignore" in entries:
                rules += self._rules_of(directory)
            if fetched.RECORD in entries:
                record |= fetched.read_record(Path(directory))
            in_package |= "__init__.py" in entries
            for entry in entries.values():
                if entry.name.startswith(".") or entry.name in _NEVER or entry.name.endswith((".ipynb", ".pyc", "~")):
                    continue
                inner = f"{name}/{entry.name}"
                if _is_ignored(entry.path + "/" if entry.is_dir() else entry.path, rules):
                    yield Entry(inner, entry.path, Kind.IGNORED)
                elif entry.is_dir():
                    pending.append(_Directory(entry.path, inner, rules, in_package, (*parents, real)))
                elif entry.is_file():
                    kind = _kind_of(entry.name, in_package)
                    known = record.get(Path(entry.path)) if record and kind is not Kind.NEEDED else None
                    is_fetched = known and known.describes(Path(entry.path))
                    yield Entry(inner, entry.path, Kind.FETCHED if is_fetched else kind)


def _kind_of(name: str, in_package: bool) -> Kind:
    if in_package or name.endswith(".py"):
        return Kind.NEEDED
    if name.lower().endswith(CONFIG_SUFFIXES):
        return Kind.CONFIG
    return Kind.DATA if name.lower().endswith(TEXT_SUFFIXES) else Kind.OTHER


def _is_pattern(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:  # git skips these too
        return False
    return True


def _is_ignored(path: str, rules: Rules) -> bool:
    """Returns whether the rules ignore the path. The innermost .gitignore that matches it decides."""
    verdicts = (spec.check_file(path.removeprefix(directory)).include for directory, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)
