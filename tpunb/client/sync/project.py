"""Which of a project's files are shipped."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from tpunb.model.errors import TpunbError

MAX_ENTRIES = 50_000
_NEVER = {"__pycache__", "node_modules", "site-packages"}
Rules = tuple[tuple[str, GitIgnoreSpec], ...]  # each with the directory that it is for, outermost first


class Project:
    """One path given to `sync`. Its files are named from its parent."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise TpunbError(f"There is no {path} to sync. Name a directory or a file of this machine.")
        self.path = path
        self._specs: dict[bytes, GitIgnoreSpec] = {}

    def import_roots(self) -> list[str]:
        if self.path.is_file() or (self.path / "__init__.py").exists():
            return ["", *[self.path.name] * (self.path == Path.cwd())]
        inside = [self.path.name, *[f"{self.path.name}/src"] * (self.path / "src").is_dir()]
        return inside if self.path == Path.cwd() else [*inside, ""]

    def _rules_of(self, directory: Path | str) -> Rules:
        try:
            data = Path(directory, ".gitignore").read_bytes()
        except OSError:
            return ()
        if data not in self._specs:
            lines = data.decode(
                "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
            ).splitlines()
            self._specs[data] = GitIgnoreSpec.from_lines(filter(_is_pattern, lines))
        return ((os.path.join(directory, ""), self._specs[data]),)

    def files(self) -> Iterator[tuple[str, str]]:
        """The name and the path of each module, and of each other file inside a package."""
        if self.path.is_file():
            yield self.path.name, str(self.path)
            return
        above = [parent for parent in self.path.parents if (parent / ".git").exists()][:1]
        outer = [p for p in reversed(self.path.parents) if above and p.is_relative_to(above[0])]
        inherited = () if (self.path / ".git").exists() else sum(map(self._rules_of, outer), ())
        pending, seen, count = [(str(self.path), self.path.name, inherited, False)], set(), 0
        while pending:
            directory, name, rules, in_package = pending.pop()
            try:
                entries = {entry.name: entry for entry in os.scandir(directory)}
            except OSError:
                continue
            if (real := os.path.realpath(directory)) in seen or {"pyvenv.cfg", "conda-meta"} & entries.keys():
                continue
            seen.add(real)
            if (count := count + len(entries)) > MAX_ENTRIES:
                raise TpunbError(
                    f"{self.path} has over {MAX_ENTRIES:,} files to look through before every cell. Name the "
                    "directories with your code, or list the others in .gitignore."
                )
            rules += self._rules_of(directory) if ".gitignore" in entries else ()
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
    verdicts = (spec.check_file(path.removeprefix(directory)).include for directory, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)
