"""Finds the synced files that a run's code may use, and stores them within a limit."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tpunb.files.synced import SyncedPath, number_in
from tpunb.model.units import format_bytes, list_some
from tpunb.process.redaction import HIDDEN, hide

MOST_BYTES = 512 * 1024
_MOST_OF_SETTINGS = 64 * 1024  # a larger file is data, and would take the code's room
_PRIVATE = re.compile(r"(^|/)\.[^./]|secret|credential|password|service.?account|(^|[/._-])(env|keys?|token)[.]json")
# Code that names a JSON file often writes it, so such a file counts only on a command line.
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".gin", ".toml", ".cfg", ".ini", ".conf")
# Parsing a large project would take a second. These take a few milliseconds, and also read a cell with magics.
_IMPORT = re.compile(rb"import[ \t]+(\([^()]*\)|(?:[\w., \t*]|\\\r?\n)+)")
_BEFORE_IMPORT = re.compile(rb"(?:^|[;:])\s*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?$")
_IMPORT_CALL = re.compile(rb"""(?:import_module|__import__)\(\s*["']([\w.]+)["']""")
_SUFFIX = re.compile(rf"\.(?:{'|'.join(suffix[1:] for suffix in _SETTINGS_SUFFIXES)})\b".encode())
_NAMED_SETTINGS = re.compile(rb"""config_path\s*=\s*["']([^"'\n]+)["']""")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def is_source(name: str) -> bool:
    return name.lower().endswith((".py", ".sh", ".json", *_SETTINGS_SUFFIXES))


def may_store(name: str) -> bool:
    """Whether a file is code or settings, and no part of its relative path suggests secrets."""
    return is_source(name) and not _PRIVATE.search(name.lower())


class SyncedFiles:
    """The synced files, by their paths on the notebook's machine."""

    def __init__(self, files: Mapping[str, bytes], paths: Iterable[SyncedPath]) -> None:
        self._numbered = numbered = {path.number: path for path in paths}
        self.files = {self.original(name): data for name, data in files.items() if number_in(name) in numbered}
        self._roots = [
            os.path.join(os.path.dirname(path.path), root) for path in numbered.values() for root in path.import_roots
        ]
        self.base = next((base for path in numbered.values() for base in path.bases), os.curdir)
        self._settings = sorted(path for path in self.files if path.endswith(_SETTINGS_SUFFIXES))

    def original(self, synced_name: str) -> str:
        return self._numbered[number_in(synced_name)].original(synced_name)

    def name_of(self, path: str) -> str:
        return os.path.relpath(path, self.base)

    def reached_from(self, paths: Iterable[str] = (), code: str = "", modules: Iterable[str] = ()) -> list[str]:
        """These files and modules, with all that they and `code` import or name, directly or not. Nearer come first."""
        found = [*paths, *self._used_by(code.encode(errors="replace"), None)]
        found += (path for module in modules for path in self._files_of(module, self._roots))
        found, seen = list(dict.fromkeys(found)), set(found)
        for path in found:  # which grows
            for other in self._used_by(self.files.get(path, b""), path):
                if other not in seen:
                    seen.add(other)
                    found.append(other)
        return found

    def _used_by(self, code: bytes, path: str | None) -> Iterator[str]:
        is_python = path is None or path.endswith(".py")
        for level, module in _imports(code) if is_python else _dotted_words(code):
            roots = [os.path.normpath(os.path.join(path or "", *[".."] * level))] if level else self._roots
            yield from self._files_of(module, roots)
        names, folders = _settings_named_in(code)
        if names or folders:
            inside = tuple(os.path.normpath(os.path.join(path or "", "..", folder)) + os.sep for folder in folders)
            yield from (one for one in self._settings if one.endswith(names) or one.startswith(inside))

    def _files_of(self, module: str, roots: Iterable[str]) -> list[str]:
        """A module's file, with those of the packages that it is in."""
        parts = module.split(".")
        for root in roots:
            stems = ["/".join([root.rstrip("/"), *parts[: count + 1]]).rstrip("/") for count in range(len(parts))]
            names = (name for stem in stems for name in (f"{stem}/__init__.py", f"{stem}.py"))
            if found := [name for name in names if name in self.files]:
                return found
        return []

    def read(self, paths: Iterable[str]) -> dict[str, bytes]:
        return {self.name_of(path): self.files[path] for path in paths if path in self.files}


@functools.lru_cache(maxsize=2048)
def _imports(code: bytes) -> tuple[tuple[int, str], ...]:
    """Each name that may be a module, with the number of dots before it."""
    found = [(0, name) for name in _IMPORT_CALL.findall(code)]
    for match in _IMPORT.finditer(code):
        line_start = code.rfind(b"\n", max(0, match.start() - 300), match.start()) + 1 or max(0, match.start() - 300)
        if before := _BEFORE_IMPORT.search(code[line_start : match.start()]):
            dots, package = before.groups(b"")
            names = re.findall(rb"[\w.]+", re.sub(rb"#.*|\bas\s+\w+", b"", match[1]))
            found += [(len(dots), (package + b"." + name).strip(b".")) for name in names or [b""]]
    return tuple((level, name.decode()) for level, name in dict.fromkeys(found))


@functools.lru_cache(maxsize=2048)
def _settings_named_in(code: bytes) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The ends of the paths of files, and the directories that are given to Hydra."""
    names = set()
    for suffix in _SUFFIX.finditer(code):
        stem = re.split(rb"[^\w.-]", code[max(0, suffix.start() - 100) : suffix.start()])[-1]
        names.add(os.sep + (stem + suffix[0]).decode())
    return tuple(names), tuple(map(os.fsdecode, _NAMED_SETTINGS.findall(code)))


def _dotted_words(text: bytes) -> list[tuple[int, str]]:
    """Settings may name code, as Hydra's `_target_` does."""
    return [(0, word.decode()) for word in dict.fromkeys(re.findall(rb"\b[A-Za-z_]\w*(?:\.\w+)+", text))]


def stored(code: Mapping[str, str], files: Mapping[str, bytes], cuts: list[str]) -> dict[str, Any]:
    """The fields for a run's log. What has no room gets a digest, by which a change still shows."""
    texts, digests, room = {}, {}, MOST_BYTES
    private = [name for name in files if name not in code and not may_store(name)]
    for name, data in ({name: text.encode(errors="replace") for name, text in code.items()} | dict(files)).items():
        is_python = name in code or name.endswith(".py")
        if name in private:
            continue
        if len(data) > (room if is_python else min(room, _MOST_OF_SETTINGS)):
            digests[name] = digest(data)
        else:
            texts[name] = hide(data.decode(errors="replace"), is_python)
            room -= len(data)
    if digests:
        limits = f"{format_bytes(MOST_BYTES)}, and a config file up to {format_bytes(_MOST_OF_SETTINGS)}"
        cuts.append(f"Source is stored up to {limits}, which leaves out {list_some(list(digests))}.")
    if private:
        cuts.append(f"A file whose name suggests secrets is not stored: {list_some(private)}.")
    return {"source": texts, "digests": digests | dict.fromkeys(private, HIDDEN)}  # a digest would let one guess
