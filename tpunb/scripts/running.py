"""Runs a script as `python` would, and leaves its globals to the cells."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tpunb.files.mirror import Mirror
from tpunb.model.errors import TpunbError
from tpunb.model.units import list_some
from tpunb.process import frames
from tpunb.runtime.context import Runtime
from tpunb.runtime.frame_variables import is_plain_name
from tpunb.runtime.reloading.reloader import Reloader
from tpunb.scripts import exiting, libraries, process_state, settings
from tpunb.scripts.metrics import Taps
from tpunb.scripts.modules import OwnModules
from tpunb.scripts.script import Script


class Scripts:
    """What one worker remembers from script to script."""

    def __init__(self) -> None:
        self._modules, self._taps = OwnModules(), Taps()
        self._left: dict[str, dict[str, int]] = {}  # for each script, the id of the value of each variable that it left

    def run(self, script: Script, runtime: Runtime, reloader: Reloader) -> None:
        recorder, support = runtime.recorder, runtime.backend.scripts
        assert recorder
        path = None if script.is_module else _find_file(script, reloader.mirror)
        self._free_earlier_variables(script, runtime)
        if warning := reloader.mirror.retry_blocked():
            recorder.write({"type": "warning", "text": warning})
        main = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._modules.imported_anew(reloader))
            stack.callback(self._leave_variables, script, main, runtime)
            libraries.start_afresh()
            stack.enter_context(process_state.restored())
            stack.enter_context(settings.watched(script, support.startup_variables, recorder))
            stack.enter_context(support.hosting())
            stack.enter_context(self._taps.feeding(recorder))
            stack.enter_context(_importing_from(_first_import_directory(path, reloader.mirror)))
            stack.enter_context(exiting.as_at_exit(runtime))
            stack.enter_context(libraries.finishing_wandb())
            sys.argv = ["-m", *script.args]
            code = _load_module(script.target, main) if path is None else _load_file(path, main)
            is_as_typed = path is not None and os.path.abspath(script.target) == str(path)
            sys.argv[0] = script.target if is_as_typed else main.__file__ or ""
            sys.modules["__main__"] = main
            _execute(code, main)

    def _free_earlier_variables(self, script: Script, runtime: Runtime) -> None:
        """Or the devices would have to hold the weights of two runs."""
        runtime.failures.take_back_lent()  # which may hide those variables
        runtime.freed_by_script = set()
        for name, value_id in self._left.pop(script.target, {}).items():
            if name in runtime.namespace and id(runtime.namespace[name]) == value_id:
                del runtime.namespace[name]
                runtime.freed_by_script.add(name)
        runtime.failures.forget()

    def _leave_variables(self, script: Script, main: ModuleType, runtime: Runtime) -> None:
        variables = {name: value for name, value in vars(main).items() if is_plain_name(name)}
        _keep_replaced(variables, os.path.basename(script.target), runtime)
        runtime.namespace.update(variables)
        for file in variables.values():  # Python would close it at exit
            if issubclass(type(file), io.IOBase):
                with contextlib.suppress(OSError, ValueError):  # it is closed, or can't be written
                    file.flush()
        self._left[script.target] = {
            n: id(value) for n, value in variables.items() if not isinstance(value, ModuleType)
        }


def _keep_replaced(variables: dict[str, Any], script: str, runtime: Runtime) -> None:
    """Names the cells' variables that the script's take the place of, and keeps their values for %tpu_undo."""
    old = {name: runtime.namespace[name] for name in variables if name in runtime.namespace}
    old = {name: value for name, value in old.items() if not _is_same(value, variables[name])}
    runtime.failures.remains.replaced |= {name: (value, f"before {script}") for name, value in old.items()}
    if names := sorted(old, key=lambda name: callable(old[name])):
        which = list_some([f"`{name}`" for name in names], 8)
        runtime.note(
            f"The variables of {script} have replaced the cells' {which}. "
            f"%tpu_undo {names[0] if len(names) == 1 else 'NAME'} brings the earlier value back.",
            is_about_variables=True,
        )


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is type(new) and type(old) in (int, float, str):
        return bool(old == new)
    return old is new or (type(old) is type(new) is ModuleType and old.__name__ == new.__name__)


def _find_file(script: Script, mirror: Mirror) -> Path:
    if script.synced_name:
        return mirror.locate(script.synced_name)
    path = Path(os.path.abspath(os.path.expanduser(script.target)))
    path = path / "__main__.py" if path.is_dir() else path
    if not path.is_file():
        raise TpunbError(
            f"There is no {script.target} on the notebook's machine, and none on the hosts. To run a module, write "
            "%tpu_run -m NAME."
        )
    return path


def _first_import_directory(path: Path | None, mirror: Mirror) -> str | None:
    if path is not None:
        return str(path.resolve().parent)
    return None if mirror.has_other_code_in_the_way else os.getcwd()


@contextlib.contextmanager
def _importing_from(directory: str | None) -> Iterator[None]:
    before = list(sys.path)
    sys.path[:0] = [directory] if directory else []
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = before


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
        raise TpunbError(f"The hosts have no module {name}. Sync its package with %tpu_sync, or connect with --pip.")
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


def _execute(code: CodeType, main: ModuleType) -> None:
    try:
        exec(code, vars(main))
    except SystemExit as error:
        if error.code not in (0, None) or isinstance(error.__context__, KeyboardInterrupt):
            raise
