"""Keeps a run from seeing edits on a host that shares the notebook's disk, as a simulated host does.

There a script runs in its own place, beside its unsynced data and what it writes. So the files stay where they are, and
only the reading of a synced file that has changed is led to the mirror's copy.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import linecache
import os
import pkgutil
import subprocess
import sys
import time
import tokenize
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import xxhash

from tpunb.files.mirror import Mirror
from tpunb.process import hooks
from tpunb.process.patches import Patches

_plain_open = open
_SETTLED_NS = 2 * 10**9  # a younger file may change again within the same tick of its disk's clock


@contextlib.contextmanager
def pinned(mirror: Mirror, run_id: str, note: Callable[[str], None]) -> Iterator[None]:
    """Inside it, Python reads and imports the synced files as they were sent, unless the run has written them."""
    if not (copies := mirror.copies_of_originals()):
        yield
        return
    pin = _Pin(copies, mirror.directory / f"written-by-{run_id}", note)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), pin)
    try:
        with Patches() as patches:
            hooks.OPENING_FILES.install(pin.patch_python, within=patches)
            hooks.IPYTHON_OPEN.install(pin.patch_ipython, within=patches)
            hooks.NUMPY_OPEN.install(pin.patch_numpy, within=patches)
            yield
    finally:
        pin.close()


class _Pin:
    def __init__(self, copies: dict[str, Path], marks: Path, note: Callable[[str], None]) -> None:
        self._copies, self._note = copies, note
        self._marks = marks  # has a file for each that the run has written, since other ranks and retries must know too
        self._names = {os.path.basename(path) for path in copies}  # which rule out most files at no cost
        self._modules = {Path(path).parent.name for path in copies if path.endswith("/__init__.py")}
        self._modules |= {name.removesuffix(".py") for name in self._names}
        self._replaced: set[str] = set()
        self._unchanged: dict[str, int] = {}  # the stamps that files had when they were found to be like their copies

    def close(self) -> None:
        """Modules that the run has imported may keep the patched functions, which do nothing more from now on."""
        self._copies, self._names = {}, set()
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        for path in self._replaced:
            linecache.cache.pop(path, None)

    def _original(self, file: object) -> str | None:
        """The synced file that an argument of `open` names, if it does."""
        if isinstance(file, str | bytes | os.PathLike) and os.path.basename(path := os.fsdecode(file)) in self._names:
            return found if (found := os.path.realpath(path)) in self._copies else None
        return None

    def _mark_of(self, original: str) -> Path:
        return self._marks / xxhash.xxh3_128_hexdigest(os.fsencode(original))

    def _give_to_run(self, originals: Iterable[str]) -> None:
        for original in originals:
            self._marks.mkdir(exist_ok=True)
            self._mark_of(original).touch()

    def _copy_to_read(self, file: object) -> Path | None:
        """The mirror's copy, if someone other than the run has changed the file. A deleted data file stays deleted."""
        if (original := self._original(file)) is None:
            return None
        stamp = _stamp(original)
        if (stamp and stamp == self._unchanged.get(original)) or self._mark_of(original).exists():
            return None
        copy, data = self._copies[original], _contents(original)
        if data == _contents(copy) or (data is None and copy.suffix != ".py"):
            if stamp and time.time_ns() - stamp > _SETTLED_NS:
                self._unchanged[original] = stamp
            return None
        if original not in self._replaced:
            self._note(f"{original} has changed on the disk. The run reads it as it was when the run started.")
        self._replaced |= {original, os.fsdecode(file)}  # type: ignore[arg-type]
        return copy

    # Opening and writing.

    def patch_python(self, patches: Patches) -> None:
        _wrap_builtin(patches, io, "open", self._open)
        _wrap_builtin(patches, os, "open", self._open_descriptor)
        patches.replace(builtins, "open", io.open)
        patches.replace(sys.modules["_io"], "open", io.open)
        patches.replace(tokenize, "_builtin_open", io.open)  # for tracebacks
        for name in ("rename", "replace"):
            _wrap_builtin(patches, os, name, self._move)
        for owner, name in ((os, "system"), (subprocess, "run"), (subprocess, "call")):
            patches.wrap(owner, name, self._run_program)

    def patch_ipython(self, patches: Patches) -> None:
        if hasattr(shell := sys.modules["IPython.core.interactiveshell"], "_modified_open"):  # a cell's `open`
            patches.wrap(shell, "io_open", self._open)

    def patch_numpy(self, patches: Patches) -> None:
        openers = sys.modules["numpy.lib._datasource"]._file_openers
        patches.replace(openers, "_file_openers", {key: openers[key] for key in openers.keys()} | {None: io.open})  # noqa: SIM118

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode).isdisjoint("wax+"):
            file = self._copy_to_read(file) or file
        elif written := self._original(file):
            self._give_to_run([written])
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if flags & (os.O_WRONLY | os.O_RDWR) and (written := self._original(path)):
            self._give_to_run([written])
        return original(path, flags, *args, **kwargs)

    def _move(self, original: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        target = os.path.realpath(os.fsdecode(dst))
        self._give_to_run([path for path in self._copies if f"{path}/".startswith(f"{target}/")])
        original(src, dst, **kwargs)

    def _run_program(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What changes while the run waits for another program, that program has written."""
        before = {path: _stamp(path) for path in self._copies}
        try:
            return original(*args, **kwargs)
        finally:
            self._give_to_run([path for path, stamp in before.items() if _stamp(path) != stamp])

    # Importing.

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Finds a module that has changed. Python's own loader would cache its old code under the new file's date."""
        if (last := name.rpartition(".")[2]) not in self._modules:
            return None
        for directory in sys.path if path is None else path:
            for file in (os.path.join(directory, last, "__init__.py"), os.path.join(directory, f"{last}.py")):
                if self._copy_to_read(file):
                    return spec_from_file_location(name, file := os.path.abspath(file), loader=_Uncached(name, file))
            if (spec := PathFinder.find_spec(name, [directory])) and spec.loader:
                break
        return None


class _AsBuiltin:
    """Unlike a function, it makes no method as a class's attribute, and is found in `os.supports_dir_fd`."""

    def __init__(self, original: Callable[..., Any], hook: Callable[..., Any], name: str) -> None:
        functools.update_wrapper(self, original)
        self._original, self._hook, self._name = original, hook, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def _wrap_builtin(patches: Patches, module: ModuleType, name: str, hook: Callable[..., Any]) -> None:
    patches.replace(module, name, _AsBuiltin(getattr(module, name), hook, f"{module.__name__}:{name}"))


class _Uncached(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(Path(self.path).read_bytes(), self.path)


def _contents(path: str | Path) -> bytes | None:
    try:
        with _plain_open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _stamp(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None
