"""Starts tpunb's classes as Ray actors on nodes that needn't have tpunb installed."""

from __future__ import annotations

import functools
import io
import pickle
import zipfile
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from tpunb.process.entry_points import EntryPoint
from tpunb.process.source import archive, build
from tpunb.transport.messages import Call, encode

Result = TypeVar("Result")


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
        """Its arguments and results are bytes, as Ray's proxy for `ray://` would try to unpickle anything else."""

        def __init__(self, build: str, digest: str, data: bytes, start: bytes) -> None:
            self._build = build
            install(digest, data)
            entry_point, args = pickle.loads(start)
            self._handler = entry_point.load()(ray.util.get_node_ip_address(), *args)

        def tpunb_build(self) -> str:
            """Every later version must keep this method as it is, since all versions ask it of each other."""
            return self._build

        def handle(self, message: bytes) -> bytes:
            from tpunb.transport import messages  # which can be imported only now

            return messages.encode(messages.dispatch(self._handler, pickle.loads(message)))

    return ray.remote(Tpunb)


class Actor:
    """A Ray actor round one of tpunb's classes, whose `@handles` methods answer the calls."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @classmethod
    def create(cls, entry_point: EntryPoint, /, *args: Any, **options: Any) -> Actor:
        """The class is given its node's address, and then `args`. The options are Ray's."""
        actor_class = _actor_class().options(num_cpus=0, **options)
        return cls(actor_class.remote(build(), *archive(), encode((entry_point, args))))

    @classmethod
    def find(cls, name: str) -> Actor | None:
        try:
            return cls(ray.get_actor(name))
        except ValueError:
            return None

    def build(self, seconds: float) -> str | None:
        """The build of tpunb that the actor runs. None means one from before actors could say so."""
        if not hasattr(self._handle, "tpunb_build"):
            return None
        return ray.get(self._handle.tpunb_build.remote(), timeout=seconds)

    def ask(self, call: Call[Result], seconds: float | None = None) -> Result:
        return pickle.loads(ray.get(self._handle.handle.remote(encode(call)), timeout=seconds))

    async def ask_async(self, call: Call[Result]) -> Result:
        return pickle.loads(await self._handle.handle.remote(encode(call)))

    def ready(self) -> Any:
        """A Ray reference that is ready once the actor has started, and that raises if the actor is dead."""
        return self._handle.__ray_ready__.remote()

    def kill(self) -> None:
        ray.kill(self._handle)
