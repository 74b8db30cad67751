"""Checkpoints in the format of `torch.distributed.checkpoint`, planned by torch_xla's planners."""

from __future__ import annotations

import contextlib
import json
import pickle
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import fsspec
import torch
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.experimental.distributed_checkpoint as xc
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch_xla.experimental.distributed_checkpoint._helpers import _sharded_cpu_state_dict

from tpunb.backends.torch_xla.checkpoints import states
from tpunb.backends.torch_xla.world import world
from tpunb.backends.training import Peers
from tpunb.model.errors import TpunbError

FORMAT, VERSION = "tpunb-torch-checkpoint", 1
_MARK = "tpunb.json"  # written last; a step without it is unfinished
_COMMIT_SECONDS = 3600.0


class _Place:
    """A path on any of fsspec's file systems, with the few methods of `Path` that checkpoints need."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.system, self.path = fsspec.core.url_to_fs(url, use_listings_cache=False)

    def __truediv__(self, name: object) -> _Place:
        return _Place(f"{self.url}/{name}")

    def exists(self) -> bool:
        return bool(self.system.exists(self.path))

    def mkdir(self, **_: bool) -> None:
        self.system.makedirs(self.path, exist_ok=True)

    def names(self) -> list[str]:
        try:
            return [name.rstrip("/").rpartition("/")[2] for name in self.system.ls(self.path, detail=False)]
        except FileNotFoundError:  # a bucket has no empty directories
            return []

    def write_text(self, text: str) -> None:
        self.write(text.encode())

    def write(self, data: bytes) -> None:
        """Writes the file under a temporary name and then renames it, so that no reader sees a part of it."""
        self.system.pipe_file(f"{self.path}.tmp", data)
        self.system.mv(f"{self.path}.tmp", self.path)

    def read(self) -> bytes:
        return bytes(self.system.cat_file(self.path))

    def unlink(self) -> None:
        self.system.rm(self.path, recursive=True)


def _wait_for(condition: Callable[[], bool], what: str) -> None:
    """Polls until `condition` is true, for at most an hour. `what` names the thing awaited, for the error message."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > _COMMIT_SECONDS:
            raise TpunbError(f"Gave up on {what} after an hour. That step is not saved.")
        time.sleep(min(1, 0.01 + waited / 10))


class _Save(NamedTuple):
    step: int
    replaces: list[int]
    done: Future[None]


class DistributedStore:
    """Stores torch checkpoints, with one directory per step. Each rank writes its own parts, on a thread."""

    def __init__(self, directory: str) -> None:
        self.directory = _Place(directory)
        self._saving: _Save | None = None

    def open(self, keep: int | None, key: str, peers: Peers) -> None:
        self._keep, self._peers = keep, peers
        self.reload()

    def reload(self) -> None:
        """Reads the list of finished steps from the directory again."""
        numbers = (int(name) for name in self.directory.names() if name.isdigit())
        self._steps = sorted(step for step in numbers if (self.directory / step / _MARK).exists())

    def steps(self) -> list[int]:
        return list(self._steps)

    def saved_once(self, state: Any) -> dict[str, Any]:
        """Returns the values of `state` that each rank has a copy of, but of which only one copy is saved."""
        states.flatten(state)  # which refuses what can't be saved
        return states.saved_once(state)

    def versions(self, state: Any) -> list[Any]:
        found, own = states.flatten(state)[0], states.saved_once(state)
        # A tensor's `_version` counts its changes in place. A detached tensor shares it, and its storage too.
        return [(tensor._version, tensor.untyped_storage()._cdata) for name, tensor in found.items() if name not in own]

    def save(self, step: int, state: Any) -> None:
        """Copies the state to host memory, and starts to write it in the background. All ranks must call it."""
        self.wait()
        torch_xla.sync(wait=True)
        xm.wait_device_ops()
        found, objects = states.flatten(state)
        place, is_first = self.directory / step, self._peers.rank == 0
        if is_first and place.exists():  # what a crash left
            if not all(name.startswith(("__", "part-", ".metadata", "failed", _MARK)) for name in place.names()):
                raise TpunbError(
                    f"{place.url} holds something other than a torch checkpoint. Choose another directory."
                )
            place.unlink()
        copies = {name: tensor.clone() for name, tensor in found.items() if not tensor.is_xla}
        on_device = {name: tensor for name, tensor in found.items() if tensor.is_xla}
        if world.per_chip:
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            copies |= {name: states.on_host(tensor) for name, tensor in on_device.items()}
        else:
            planner = xc.SPMDSavePlanner()
            copies |= _sharded_cpu_state_dict({name: tensor.detach() for name, tensor in on_device.items()})
        planner.set_up_planner(copies | {states.OBJECTS: pickle.dumps(objects)}, is_coordinator=is_first)
        with warnings.catch_warnings(action="ignore"):
            plans, metadata = planner.create_global_plan(self._peers.all_gather(planner.create_local_plan()))
        writer = FsspecWriter(place.url, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(is_first)
        plan = planner.finish_plan(writer.prepare_global_plan(plans)[self._peers.rank])
        self._steps.append(step)
        first_kept = -self._keep if self._keep else 0
        dropped, self._steps = self._steps[:first_kept], self._steps[first_kept:]
        done = Future[None]()
        self._saving = _Save(step, dropped, done)

        def write() -> None:
            place.mkdir()
            try:
                results: Any = writer.write_data(plan, planner).wait()
            except Exception as error:
                results = f"rank {self._peers.rank} could not write: {error}"
            (place / f"part-{self._peers.rank}").write(pickle.dumps(results))
            if is_first:
                self._commit(place, lambda parts: writer.finish(metadata, parts), dropped)
            _wait_for(lambda: (place / _MARK).exists() or (place / "failed").exists(), f"rank 0 finishing {place.url}")
            if (place / "failed").exists():
                cause = (place / "failed").read().decode() or "another rank could not write"
                raise TpunbError(f"Step {step} is not saved, as {cause}.")

        def run() -> None:
            try:
                done.set_result(write())  # type: ignore[func-returns-value]
            except Exception as error:
                # Even an empty file tells the other ranks not to wait.
                with contextlib.suppress(Exception):  # the storage may fail again, and the first error is the cause
                    place.system.touch((place / "failed").path, truncate=False)
                done.set_exception(error)

        threading.Thread(target=run, name="tpunb-checkpoint", daemon=True).start()

    def _commit(self, place: _Place, finish: Callable[[list[Any]], None], dropped: list[int]) -> None:
        """Waits for every rank's part, marks the step as finished or failed, and removes the `dropped` steps.

        Only rank 0 runs this. Old steps are removed only if the new one was saved.
        """
        names = [f"part-{rank}" for rank in range(self._peers.count)]

        def all_written_or_failed() -> bool:
            present = set(place.names())
            return set(names) <= present or "failed" in present

        _wait_for(all_written_or_failed, f"the other ranks' parts of {place.url}")
        if (place / "failed").exists():
            return None
        parts = [pickle.loads((place / name).read()) for name in names]
        if failures := [part for part in parts if isinstance(part, str)]:
            return (place / "failed").write_text(failures[0])
        finish(parts)
        for name in names:
            (place / name).unlink()
        (place / _MARK).write_text(json.dumps({"format": FORMAT, "version": VERSION}))
        for step in dropped:
            (self.directory / step / _MARK).unlink()
            (self.directory / step).unlink()

    def wait(self) -> None:
        """Waits for the save that is in progress, and raises its error if it failed."""
        if self._saving:
            save = self._saving
            error, self._saving = save.done.exception(), None
            if error:  # the older steps that it would have replaced are still there
                self._steps = sorted({*self._steps, *save.replaces} - {save.step})
                raise error

    def restore(self, step: int, like: Any) -> Any:
        """Loads a step into the modules, optimizers and tensors of `like`, and returns the restored state."""
        place = self.directory / step
        version = json.loads((place / _MARK).read())["version"]
        if version > VERSION:
            raise TpunbError(f"{place.url} has format version {version}, and this tpunb reads {VERSION}. Upgrade it.")

        def load(targets: dict[str, Any]) -> dict[str, Any]:
            planner = dcp.DefaultLoadPlanner() if world.per_chip else xc.SPMDLoadPlanner()
            with warnings.catch_warnings(action="ignore"):  # each rank reads its own parts, so it needs no group
                dcp.load(targets, storage_reader=FsspecReader(place.url), planner=planner, no_dist=True)
            return targets

        objects = pickle.loads(load({states.OBJECTS: b""})[states.OBJECTS])
        stored = dict(FsspecReader(place.url).read_metadata().state_dict_metadata)
        del stored[states.OBJECTS]

        def peek(name: str) -> Any:
            return load({name: torch.empty(stored[name].size, dtype=stored[name].properties.dtype)})[name]

        try:
            return states.restore(like, stored, objects, load, peek, self._peers)
        except states.Mismatch as error:
            raise TpunbError(
                f"Step {step} in {self.directory.url} doesn't match the state that was given: {error}. "
                "Give a state of the structure and shapes that were saved, or choose another directory."
            ) from None

    def to_parts(self, state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        found, objects = states.flatten(state)
        return {name: states.detached(tensor) for name, tensor in found.items()}, objects

    def from_parts(self, parts: tuple[dict[str, Any], dict[str, Any]], like: Any) -> Any:
        found, objects = parts

        def load(targets: dict[str, Any]) -> None:
            for name, target in targets.items():
                getattr(target, "padded", target).copy_(found[name])

        stored = {name: states.describe(tensor) for name, tensor in found.items()}
        return states.restore(like, stored, objects, load, found.__getitem__, self._peers)
