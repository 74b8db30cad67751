"""Runs a script as `python` would, and leaves its globals to the cells."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType

from tpunb.files.mirror import Mirror
from tpunb.model.errors import TpunbError
from tpunb.process import frames
from tpunb.runtime.context import Runtime
from tpunb.runtime.reloading.reloader import Reloader
from tpunb.scripts import exiting, interpreter, libraries, process_state, settings
from tpunb.scripts.cell_changes import CellChanges
from tpunb.scripts.finding import not_found
from tpunb.scripts.leftovers import Leftovers
from tpunb.scripts.metrics import Taps
from tpunb.scripts.modules import Imports, OwnModules
from tpunb.scripts.script import Script


class Scripts:
    """What one worker remembers from script to script."""

    def __init__(self, leftovers: Leftovers, changes: CellChanges) -> None:
        self.leftovers, self.changes = leftovers, changes
        self.has_run = False
        self.reason_to_stay = ""  # why the next script doesn't get new workers
        self._modules, self._taps = OwnModules(), Taps()

    def run(self, script: Script, runtime: Runtime, reloader: Reloader) -> None:
        recorder, support, mirror = runtime.recorder, runtime.backend.scripts, reloader.mirror
        assert recorder
        path = None if script.is_module else _find_file(script, mirror)
        if warning := mirror.retry_blocked():
            recorder.write({"type": "warning", "text": warning})
        main, directory = ModuleType("__main__"), _first_import_directory(path, mirror)
        imports = Imports([directory] if directory else [], {})
        vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._naming_fresh())
            stack.enter_context(self._modules.imported_anew(reloader))
            stack.enter_context(self.leftovers.making_way(script, main, imports))
            libraries.start_afresh()
            stack.enter_context(process_state.restored(main))
            stack.enter_context(interpreter.restored(runtime.backend))
            stack.enter_context(settings.watched(script, support.startup_variables, recorder))
            stack.enter_context(support.hosting())
            stack.enter_context(self._taps.feeding(recorder))
            stack.enter_context(imports.growing())
            stack.enter_context(exiting.as_at_exit(runtime))
            stack.enter_context(libraries.finishing())
            sys.argv = ["-m", *script.args]
            code = _load_module(script.target, main) if path is None else _load_file(path, main)
            is_as_typed = path is not None and os.path.abspath(script.target) == str(path)
            sys.argv[0] = script.target if is_as_typed else main.__file__ or ""
            sys.modules["__main__"] = main
            runtime.own_thread("run_script").takes_sigint = True
            has_exited = exiting.execute(code, main, (0, 1) if script.asks_for_help else (0,))  # absl's help gives 1
            self.leftovers.are_unwanted = has_exited and script.asks_for_help

    @contextlib.contextmanager
    def _naming_fresh(self) -> Iterator[None]:
        reason, self.reason_to_stay, self.has_run = self.reason_to_stay, "", True
        try:
            yield
        except (Exception, SystemExit) as error:
            if reason:
                note = f"(It ran in an earlier script's workers, since {reason}. %tpu_run --fresh takes new ones.)"
                vars(error).setdefault("__notes__", []).append(note)  # `add_note` fails if it is frozen
            raise


def _find_file(script: Script, mirror: Mirror) -> Path:
    if script.synced_name:
        return mirror.locate(script.synced_name)
    path = Path(os.path.abspath(os.path.expanduser(script.target)))
    path = path / "__main__.py" if path.is_dir() else path
    if not path.is_file():
        raise not_found(script.target, is_module=False)
    return path


def _first_import_directory(path: Path | None, mirror: Mirror) -> str | None:
    if path is not None:
        return str(path.resolve().parent)
    return None if mirror.has_other_code_in_the_way else os.getcwd()


def _load_file(path: Path, main: ModuleType) -> CodeType:
    main.__file__ = str(path)
    if frames.is_library_file(main.__file__):
        frames.adopt(main.__file__)
    try:
        return compile(path.read_bytes(), main.__file__, "exec", dont_inherit=True)
    except OSError as error:
        raise TpunbError(f"Can't read {path}: {error.strerror}.") from None


def _load_module(name: str, main: ModuleType) -> CodeType:
    try:
        _adopt_if_installed(name.partition(".")[0])
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # a package on the way has failed to import another
            raise
        spec = None
    if spec is None:
        raise not_found(name, is_module=True)
    if spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__", main)
    code = spec.loader.get_code(name) if hasattr(spec.loader, "get_code") else None  # type: ignore[union-attr]
    if code is None:
        raise TpunbError(f"The module {name} has no Python code to run.")
    vars(main).update(__file__=spec.origin, __spec__=spec, __loader__=spec.loader, __package__=spec.parent)
    return code


def _adopt_if_installed(top_name: str) -> None:
    """The package that is run counts as the user's code, already while it is imported."""
    if spec := importlib.util.find_spec(top_name):
        folders = [os.path.join(folder, "") for folder in spec.submodule_search_locations or ()]
        for path in filter(frames.is_library_file, folders or [spec.origin or ""]):
            frames.adopt(path)
