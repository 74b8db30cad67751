"""Takes the user's synced code along to Ray's own workers, which run Ray Data's tasks and Ray Train's jobs.

Ray's runtime environments can't do it: they are fixed when a driver starts, and the code changes from cell to cell.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tpunb.files.synced import SyncedCode
from tpunb.process import hooks
from tpunb.process.frames import is_library_file
from tpunb.process.patches import Patches

CONTEXT_KEY = "tpunb_synced_code"  # in Ray Data's context, which every task gets


def carrier(read: Callable[[], tuple[bytes, tuple[str, ...]]]) -> Any:
    """An object that installs an archive wherever it is unpickled, and can be pickled again from there.

    It uses nothing of tpunb's, which that process may lack.
    """

    class Carrier:
        def __init__(self, read: Callable[[], tuple[bytes, tuple[str, ...]]]) -> None:
            self.read = read

        def __deepcopy__(self, memo: Any) -> Any:
            return self

        def __reduce__(self) -> tuple[Any, ...]:
            return type(self).arrive, self.read()

        @classmethod
        def arrive(cls, archive: bytes, roots: tuple[str, ...]) -> Any:
            import hashlib
            import io
            import os
            import shutil
            import sys
            import tempfile
            import zipfile

            import ray

            if archive and ray.is_initialized() and not hasattr(sys, "tpunb_syncs_itself"):
                temporary = ray.get_runtime_context().worker.node.get_temp_dir_path()
                prefix = os.path.join(temporary, f"tpunb-synced-{os.getuid()}-")
                directory = prefix + hashlib.sha256(archive).hexdigest()[:32]
                if not os.path.isdir(directory):
                    staging = tempfile.mkdtemp(dir=temporary)
                    zipfile.ZipFile(io.BytesIO(archive)).extractall(staging)
                    try:
                        os.rename(staging, directory)
                    except OSError:  # another worker got there first
                        shutil.rmtree(staging)
                if os.stat(directory).st_uid != os.getuid():
                    raise PermissionError(f"{directory} belongs to another user. Remove it.")
                for name, module in list(sys.modules.items()):  # a worker may have served an earlier version
                    file = str(getattr(module, "__dict__", {}).get("__file__"))
                    if file.startswith(prefix) and not file.startswith(directory):
                        del sys.modules[name]
                others = [entry for entry in sys.path if not entry.startswith(prefix)]
                sys.path[:] = [*(os.path.join(directory, root) for root in roots), *others]
            return cls(lambda: (archive, roots))

    return Carrier(read)


def install(code: SyncedCode) -> None:
    """Makes the code importable in this process, which must be one of Ray's."""
    carrier(lambda: (b"", ())).arrive(code.archive, code.roots)


def send_with_datasets(current: Callable[[], SyncedCode | None]) -> None:
    """Has the datasets that this process makes take the synced code to their tasks. It doesn't import Ray Data."""

    def is_by_value(original: Any, module: ModuleType) -> bool:
        code, file = current(), getattr(module, "__file__", None) or "<string>"
        is_synced = code and module.__name__.partition(".")[0] in code.top_names and not is_library_file(file)
        return bool(is_synced) or original(module)

    def read() -> tuple[bytes, tuple[str, ...]]:
        code = current()
        return (code.archive, code.roots) if code else (b"", ())

    def prepare(patches: Patches, ray_data: ModuleType) -> None:
        # A task unpickles its function first, so that must hold what it refers to. The carrier serves later imports.
        patches.wrap(sys.modules["ray.cloudpickle.cloudpickle"], "_is_registered_pickle_by_value", is_by_value)
        ray_data.DataContext.get_current().set_config(CONTEXT_KEY, carrier(read))

    vars(sys)["tpunb_syncs_itself"] = True
    hooks.RAY_DATA_CODE.install_on_import(prepare)
