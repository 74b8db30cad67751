"""Starts tpunb's classes as Ray actors on nodes that needn't have tpunb installed."""

from __future__ import annotations

import functools
import importlib
import io
import zipfile
from collections.abc import Callable
from typing import Any

import ray

from tpunb.process.starting import archive


def installer() -> Callable[[str, bytes], None]:
    """A function that makes `archive()` importable. It is local and uses no global, so Ray pickles it whole."""

    def install(digest: str, data: bytes) -> None:
        import os
        import shutil
        import sys
        import tempfile

        import ray

        # Inside Ray's own temporary directory, so that it goes when that does.
        temporary = ray.get_runtime_context().worker.node.get_temp_dir_path()
        root = os.path.join(temporary, f"tpunb-{os.getuid()}-{digest}")
        if not os.path.isdir(root):
            staging = tempfile.mkdtemp(dir=temporary)
            zipfile.ZipFile(io.BytesIO(data)).extractall(staging)
            try:
                os.rename(staging, root)
            except OSError:
                shutil.rmtree(staging)  # another actor got there first
        if os.stat(root).st_uid != os.getuid():
            raise PermissionError(f"{root} belongs to another user. Remove it, and connect again.")
        sys.path.insert(0, root)

    return install


@functools.cache
def _actor_class() -> Any:
    install = installer()

    class Tpunb:
        def __init__(self, digest: str, data: bytes, module: str, name: str, *args: Any) -> None:
            install(digest, data)
            self.served = getattr(importlib.import_module(module), name)(ray.util.get_node_ip_address(), *args)

        def call(self, method: str, *args: Any) -> Any:
            return getattr(self.served, method)(*args)

    return ray.remote(Tpunb)


def create_actor(module: str, name: str, /, *args: Any, **options: Any) -> Any:
    """An actor round `module.name(node_ip, *args)`, whose methods `actor.call` reaches."""
    return _actor_class().options(num_cpus=0, **options).remote(*archive(), module, name, *args)
