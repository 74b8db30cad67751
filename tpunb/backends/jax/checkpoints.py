"""Checkpoints as Orbax's CheckpointManager writes them."""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Any

import jax
import numpy as np

from tpunb.backends.jax import private
from tpunb.backends.jax.arrays import is_array, is_key
from tpunb.backends.jax.capacity import sizes
from tpunb.backends.jax.guard import stamps
from tpunb.backends.jax.memory.parking import home_of
from tpunb.backends.training import Peers
from tpunb.guard.origins import combine
from tpunb.model.errors import TpunbError, needs_extra
from tpunb.process import hooks
from tpunb.process.patches import Patches


def _is_local(leaf: Any) -> bool:
    """Whether each host has this array for itself, as with a count that no step has touched. Orbax refuses those."""
    return is_array(leaf) and leaf.is_fully_addressable and (jax.process_count() > 1 or not home_of(leaf).committed)


def _is_empty(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and 0 in getattr(leaf, "shape", ())


def _stand_in(leaf: Any) -> np.ndarray | None:
    """A small array for a leaf that Orbax refuses: the bytes of a text, or the shape of an empty array."""
    if isinstance(leaf, str | bytes):
        data = leaf.encode("utf-8", "surrogatepass") if isinstance(leaf, str) else leaf
        return np.frombuffer(data + b"\0", np.uint8)  # with one more byte, so that it is never empty itself
    return np.array(leaf.shape, np.int64) if _is_empty(leaf) else None


def _from_stand_in(path: Any, like: Any, stored: np.ndarray) -> Any:
    if isinstance(like, str | bytes):
        data = stored.tobytes()[:-1]
        return data.decode("utf-8", "surrogatepass") if isinstance(like, str) else data
    if stored.tolist() != list(like.shape):
        raise ValueError(f"state{jax.tree_util.keystr(path)} is {list(like.shape)}, and was saved with another shape")
    return (
        jax.numpy.zeros(like.shape, like.dtype, device=like.sharding)
        if isinstance(like, jax.ShapeDtypeStruct)
        else like
    )


def _check_storable(path: Any, leaf: Any) -> None:
    is_numpy_numbers = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
    if not (is_array(leaf) or is_numpy_numbers or isinstance(leaf, int | float | str | bytes)):
        kind = f"an array of {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"of type {type(leaf).__name__}"
        raise TpunbError(
            f"Can't save state{jax.tree_util.keystr(path)}, which is {kind}. A checkpoint holds arrays of numbers, "
            "numbers and text. Convert it, or leave it out of the state."
        )


def _to_stored(leaf: Any) -> Any:
    if (stand_in := _stand_in(leaf)) is not None:
        return stand_in
    leaf = jax.random.key_data(leaf) if is_array(leaf) and is_key(leaf) else leaf
    return np.array(leaf) if _is_local(leaf) or isinstance(leaf, np.generic) else leaf


def _to_abstract(leaf: Any) -> Any:
    if _is_local(leaf) or _is_empty(leaf) or not (is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)):
        return _to_stored(leaf)
    stored = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
    if leaf.sharding is None:
        return np.empty(stored.shape, stored.dtype)
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=home_of(leaf).sharding)


def _from_stored(path: Any, like: Any, stored: Any) -> Any:
    if isinstance(like, str | bytes) or _is_empty(like):
        return _from_stand_in(path, like, stored)
    if not (is_array(like) or isinstance(like, jax.ShapeDtypeStruct)):
        return stored
    if is_key(like):
        stored = jax.random.wrap_key_data(stored, impl=private.key_impl(like))
    if stored.shape != like.shape:
        raise ValueError(
            f"state{jax.tree_util.keystr(path)} is {list(like.shape)}, and was saved as {list(stored.shape)}"
        )
    array = stored if is_array(stored) else jax.numpy.asarray(stored, like.dtype)
    # One that was not committed to a device must stay free to join arrays on any mesh.
    home = home_of(like)
    return jax.device_put(array, home.sharding) if _is_local(like) and home.committed else array


class _Version:
    """Is equal for one array, and for two that the same programs have made from the same arrays."""

    def __init__(self, array: Any) -> None:
        origin = stamps.known_origin(array)
        self._array = weakref.ref(stamps.plain_array(array))
        self._inputs = combine([origin]) if origin and not origin[0].is_provisional else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Version):
            return False
        return self._array() is other._array() or (self._inputs is not None and self._inputs == other._inputs)


def _stop_caching_listings(directory: Any) -> None:
    """Has Orbax ask a bucket what is in it. gcsfs keeps each listing for ever, and would miss other hosts' files."""
    if find_file_system := getattr(directory._backend, "fs", None):  # only fsspec's backend has it
        listings = find_file_system(directory).dircache
        listings.use_listings_cache = False
        listings.clear()


def _has_room_to_split_replicas(state: Any) -> bool:
    """To share the writing, Orbax has each replica of a shard cut a part out of it. It does so on the device."""
    parts = 0
    for array in (leaf for leaf in jax.tree.leaves(state) if is_array(leaf) and leaf.size and not _is_local(leaf)):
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
        jax.tree_util.tree_map_with_path(_check_storable, state)
        leaves = jax.tree_util.tree_leaves_with_path(state)
        return {jax.tree_util.keystr(path): _to_stored(a) for path, a in leaves if _is_local(a) or not is_array(a)}

    def versions(self, state: Any) -> list[Any]:
        return [_Version(leaf) for leaf in jax.tree.leaves(state) if is_array(leaf) and not _is_local(leaf)]

    def save(self, step: int, state: Any) -> None:
        with jax.set_mesh(None), contextlib.ExitStack() as undo:
            if False in self._peers.tally(_has_room_to_split_replicas(state)):
                undo.callback((patches := Patches()).undo)
                hooks.ORBAX_REPLICAS.install(self._write_replicas_whole, within=patches)
            self._manager.save(
                step, args=self._ocp.args.StandardSave(_boxed(jax.tree.map(_to_stored, state))), force=True
            )

    def _write_replicas_whole(self, patches: Patches) -> None:
        patches.replace(self._ocp.type_handlers.get_type_handler(jax.Array), "_use_replica_parallel", False)

    def restore(self, step: int, like: Any) -> Any:
        try:
            with jax.set_mesh(None):
                abstract = jax.tree.map(_to_abstract, like)
                boxed = _boxed(abstract)
                stored = self._manager.restore(step, args=self._ocp.args.StandardRestore(boxed))
                return jax.tree_util.tree_map_with_path(
                    _from_stored, like, stored if boxed is abstract else stored["value"]
                )
        except (ValueError, KeyError) as error:
            raise TpunbError(
                f"Step {step} in {self.directory} doesn't match the state that was given: {str(error)[:1500]}\n"
                "Give a state of the structure and shapes that were saved, or choose another directory."
            ) from None

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def to_parts(self, state: Any) -> dict[str, Any]:
        return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree_util.tree_leaves_with_path(state)}

    def from_parts(self, parts: dict[str, Any], like: Any) -> Any:
        wanted = self.to_parts(like)
        if odd := wanted.keys() ^ parts.keys():
            raise ValueError(f"only one of them has state{min(odd)}")
        with jax.set_mesh(None):
            leaves = [_conformed(path, parts.pop(path), leaf) for path, leaf in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _conformed(path: str, leaf: Any, like: Any) -> Any:
    """Gives a leaf from a copy in memory the dtype and the sharding of `like`."""
    if hasattr(like, "shape") and np.shape(leaf) != like.shape:
        raise ValueError(f"state{path} is {list(like.shape)}, and was saved as {list(np.shape(leaf))}")
    if not (is_array(like) or isinstance(like, jax.ShapeDtypeStruct)):
        return leaf
    if not is_array(leaf) or leaf.dtype != like.dtype:
        leaf = jax.numpy.asarray(leaf, like.dtype)
    # Where `like` is on no mesh yet, as a count that no step has touched, the leaf stays where the steps have put it.
    like = home_of(like)
    is_placed = like.sharding is not None and getattr(like, "committed", True)
    if not is_placed or leaf.sharding == like.sharding:
        return leaf
    if like.sharding.is_fully_addressable and not leaf.is_fully_addressable and leaf.is_fully_replicated:
        leaf = leaf.addressable_data(0)
    return jax.device_put(leaf, like.sharding)


def _boxed(state: Any) -> Any:
    """Puts a bare array into a dict, as Orbax saves only trees."""
    return {"value": state} if jax.tree_util.all_leaves([state]) else state
