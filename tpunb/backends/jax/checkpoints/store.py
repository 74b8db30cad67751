"""Checkpoints as Orbax's CheckpointManager writes them."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import jax
import numpy as np

from tpunb.backends.casting import refuse_loss
from tpunb.backends.jax.arrays import contents, is_array
from tpunb.backends.jax.capacity import sizes
from tpunb.backends.jax.checkpoints import leaves
from tpunb.backends.jax.copying import mark_of
from tpunb.backends.jax.guard import stamps
from tpunb.backends.training import Peers
from tpunb.guard.origins import combine
from tpunb.model.errors import TpunbError, needs_extra
from tpunb.process import hooks
from tpunb.process.patches import Patches


class _Version:
    """Is equal for one array, and for two that the same programs have made from the same arrays."""

    def __init__(self, array: Any) -> None:
        origin = stamps.known_origin(array)
        self._mark = mark_of(array)
        self._inputs = combine([origin]) if origin and not origin[0].is_provisional else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Version):
            return False
        return self._mark == other._mark or (self._inputs is not None and self._inputs == other._inputs)


def _stop_caching_listings(directory: Any) -> None:
    """Has Orbax ask a bucket what is in it. gcsfs keeps each listing for ever, and would miss other hosts' files."""
    if find_file_system := getattr(directory._backend, "fs", None):  # only fsspec's backend has it
        listings = find_file_system(directory).dircache
        listings.use_listings_cache = False
        listings.clear()


def _has_room_to_split_replicas(state: Any) -> bool:
    """To share the writing, Orbax has each replica of a shard cut a part out of it. It does so on the device."""
    parts = 0
    for array in (
        leaf for leaf in jax.tree.leaves(state) if is_array(leaf) and leaf.size and not leaves.is_local(leaf)
    ):
        replicas = array.sharding.num_devices * math.prod(array.sharding.shard_shape(array.shape)) // array.size
        if replicas > 1:
            parts += sizes.shard_bytes(array.shape, array.dtype, array.sharding) // replicas
    return 2 * parts <= min(sizes.free_bytes().values(), default=math.inf)  # with a margin for a chip's padding


class OrbaxStore:
    def __init__(self, directory: str) -> None:
        with needs_extra("train", "tpunb.Checkpoints"):
            import orbax.checkpoint
            from etils import epath

            self.directory = epath.Path(directory)
            hooks.BUCKET_LISTINGS.install(lambda _: _stop_caching_listings(self.directory))
        self._ocp = orbax.checkpoint

    def open(self, keep: int | None, key: str, peers: Peers) -> None:
        self._peers = peers
        barriers = self._ocp.options.MultiprocessingOptions(barrier_sync_key_prefix=key)
        options = self._ocp.CheckpointManagerOptions(
            max_to_keep=keep, cleanup_tmp_directories=True, multiprocessing_options=barriers
        )
        with jax.set_mesh(None):
            self._manager = self._ocp.CheckpointManager(self.directory, options=options)
        self._manager.reached_preemption = lambda step: False  # `Checkpoints` acts on notices itself

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def reload(self) -> None:
        self._manager.reload()

    def saved_once(self, state: Any) -> dict[str, Any]:
        jax.tree_util.tree_map_with_path(leaves.check_storable, _without_refs(state))
        parts = self.to_parts(state)
        return {path: leaves.to_stored(a) for path, a in parts.items() if leaves.is_local(a) or not is_array(a)}

    def versions(self, state: Any) -> list[Any]:
        return [
            _Version(leaf) for leaf in self.to_parts(state).values() if is_array(leaf) and not leaves.is_local(leaf)
        ]

    def save(self, step: int, state: Any) -> None:
        state = _without_refs(state)
        with jax.set_mesh(None), contextlib.ExitStack() as undo:
            if False in self._peers.tally(_has_room_to_split_replicas(state)):
                undo.callback((patches := Patches()).undo)
                hooks.ORBAX_REPLICAS.install(self._write_replicas_whole, within=patches)
            self._manager.save(
                step, args=self._ocp.args.StandardSave(_boxed(jax.tree.map(leaves.to_stored, state))), force=True
            )

    def _write_replicas_whole(self, patches: Patches) -> None:
        patches.replace(self._ocp.type_handlers.get_type_handler(jax.Array), "_use_replica_parallel", False)

    def restore(self, step: int, like: Any) -> Any:
        try:
            return self.from_parts(self._read_parts(step, _without_refs(like)), like)
        except (ValueError, KeyError) as error:
            raise TpunbError(
                f"Step {step} in {self.directory} doesn't match the state that was given: {str(error)[:1500]}\n"
                "Give a state of the structure and shapes that were saved, or choose another directory."
            ) from None

    def _read_parts(self, step: int, like: Any) -> dict[str, Any]:
        metadata = self._ocp.StandardCheckpointHandler().metadata(self.directory / str(step) / "default")
        saved = {_plain_keys(path): one for path, one in jax.tree_util.tree_leaves_with_path(metadata.tree)}
        is_bare = _boxed(like) is not like

        def ask_for(path: Any, leaf: Any) -> Any:
            name = f"state{jax.tree_util.keystr(path[is_bare:])}"
            if (found := saved.get(_plain_keys(path))) is None:
                raise ValueError(f"only one of them has {name}")
            leaves.check_form(name, found, leaf)
            return leaves.to_read_into(found, leaf)

        with jax.set_mesh(None):
            wanted = jax.tree_util.tree_map_with_path(ask_for, _boxed(like))
            stored = self._manager.restore(step, args=self._ocp.args.StandardRestore(wanted))
        return self.to_parts(stored["value"] if is_bare else stored)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def to_parts(self, state: Any) -> dict[str, Any]:
        return {jax.tree_util.keystr(path): contents(leaf) for path, leaf in jax.tree_util.tree_leaves_with_path(state)}

    def from_parts(self, parts: dict[str, Any], like: Any) -> Any:
        wanted = self.to_parts(like)
        if odd := wanted.keys() ^ parts.keys():
            raise ValueError(f"only one of them has state{min(odd)}")
        with jax.set_mesh(None):
            for path, leaf in wanted.items():
                stored = leaves.as_numbers(parts[path])
                parts[path] = stored if is_array(stored) else np.asarray(stored)
                leaves.check_form(f"state{path}", parts[path], leaf)
            losses = (leaves.loss_in_cast(f"state{path}", parts[path], leaf) for path, leaf in wanted.items())
            refuse_loss(self._peers, next(filter(None, losses), ""))
            restored = [leaves.from_stored(f"state{path}", parts.pop(path), leaf) for path, leaf in wanted.items()]
            restored = leaves.fill_refs(jax.tree.leaves(like), restored)
        return jax.tree.unflatten(jax.tree.structure(like), restored)


def _without_refs(state: Any) -> Any:
    return jax.tree.map(contents, state)


def _plain_keys(path: Any) -> tuple[str, ...]:
    """A path as Orbax stores it, which doesn't tell a dict's key from an attribute or an index."""
    return tuple(jax.tree_util.keystr([key], simple=True) for key in path)


def _boxed(state: Any) -> Any:
    """Puts a bare array into a dict, as Orbax saves only trees."""
    return {"value": state} if jax.tree_util.all_leaves([state]) else state
