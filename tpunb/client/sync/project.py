"""Decides which of a project's files are shipped to the hosts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from tpunb.model.errors import TpunbError

MAX_ENTRIES = 50_000
_NEVER = {"__pycache__", "node_modules", "site-packages"}
Rules = tuple[tuple[str, GitIgnoreSpec], ...]  # each .gitignore with its directory, outermost first


class Project:
    """A file or directory that was given to `sync`. The names of its files are relative to its parent directory."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise TpunbError(f"There is no {path} to sync. Name a directory or a file of this machine.")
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
        return sum(map(self._rules_of, outer), ())

    def files(self) -> Iterator[tuple[str, str]]:
        """Yields the name and the path of each module, and of each data file inside a package."""
        if self.path.is_file():
            yield self.path.name, str(self.path)
            return
        pending = [(str(self.path), self.path.name, self._inherited_rules(), False)]
        seen, count = set(), 0
        while pending:
            directory, name, rules, in_package = pending.pop()
            try:
                entries = {entry.name: entry for entry in os.scandir(directory)}
            except OSError:
                continue
            real = os.path.realpath(directory)
            is_environment = "pyvenv.cfg" in entries or "conda-meta" in entries
            if real in seen or is_environment:
                continue
            seen.add(real)
            count += len(entries)
            if count > MAX_ENTRIES:
                raise TpunbError(
                    f"{self.path} has over {MAX_ENTRIES:,} files to look through before every cell. Name the "
                    "directories with your code, or list the others in .gitignore."
                )
            if ".gitignore" in entries:
                rules += self._rules_of(directory)
            in_package |= "__init__.py" in entries
            for entry in entries.values():
                if entry.name.startswith(".") or entry.name in _NEVER:
                    continue
                if entry.is_dir():
                    if not _is_ignored(entry.path + "/", rules):
                        pending.append((entry.path, f"{name}/{entry.name}", rules, in_package))
                elif _is_shipped(entry, in_package) and not _is_ignored(entry.path, rules):
                    yield f"{name}/{entry.name}", entry.path


def _is_shipped(entry: os.DirEntry[str], in_package: bool) -> bool:
    is_data = in_package and not entry.name.endswith((".ipynb", ".pyc", "~"))
    return (is_data or entry.name.endswith(".py")) and entry.is_file()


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
