"""How a leaf of a state is stored, and how a stored one becomes like its template, from the disk or from memory."""

from __future__ import annotations

from collections import Counter
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding, PartitionSpec

from tpunb.arrays.layout import bounds
from tpunb.backends import casting
from tpunb.backends.jax import arrays, private
from tpunb.backends.jax.arrays import is_array, is_key
from tpunb.backends.jax.memory.parking import home_of
from tpunb.model.errors import TpunbError


def is_local(leaf: Any) -> bool:
    """Whether each host has this array for itself, as with a count that no step has touched. Orbax refuses those."""
    return is_array(leaf) and leaf.is_fully_addressable and (jax.process_count() > 1 or not home_of(leaf).committed)


def _is_for_devices(like: Any) -> bool:
    return is_array(like) or isinstance(like, jax.ShapeDtypeStruct)


def _is_empty(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and 0 in getattr(leaf, "shape", ())


def check_storable(path: Any, leaf: Any) -> None:
    is_numpy_numbers = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
    if isinstance(leaf, int) and np.asarray(leaf).dtype == object:
        kind = "an integer of over 64 bits"
    elif is_array(leaf) or is_numpy_numbers or isinstance(leaf, int | float | str | bytes):
        return
    else:
        kind = f"an array of {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"of type {type(leaf).__name__}"
    raise TpunbError(
        f"Can't save state{jax.tree_util.keystr(path)}, which is {kind}. A checkpoint holds arrays of numbers, "
        "numbers and text. Convert it, or leave it out of the state."
    )


def as_numbers(leaf: Any) -> Any:
    """A text becomes its bytes, an empty array its shape, and a PRNG key its data. Orbax refuses those."""
    if isinstance(leaf, str | bytes):
        data = leaf.encode("utf-8", "surrogatepass") if isinstance(leaf, str) else leaf
        return np.frombuffer(data + b"\0", np.uint8)  # with one more byte, so that it is never empty itself
    if _is_empty(leaf):
        return np.array(leaf.shape, np.int64)
    return jax.random.key_data(leaf) if is_array(leaf) and is_key(leaf) else leaf


def to_stored(leaf: Any) -> Any:
    leaf = as_numbers(leaf)
    return np.array(leaf) if is_local(leaf) or isinstance(leaf, np.generic) else leaf


def _stored_shape(like: Any) -> tuple[int, ...]:
    if _is_empty(like):
        return (len(like.shape),)
    return jax.eval_shape(jax.random.key_data, like).shape if _is_for_devices(like) and is_key(like) else np.shape(like)


def _dtype_for(like: Any) -> np.dtype | None:
    """The dtype that a stored leaf must take. A Python number has none, and takes whatever was saved."""
    if not hasattr(like, "dtype") or _is_empty(like):
        return None
    if _is_for_devices(like) and is_key(like):
        return np.dtype(np.uint32)
    return jax.dtypes.canonicalize_dtype(like.dtype) if isinstance(like, jax.ShapeDtypeStruct) else like.dtype


def check_form(name: str, saved: Any, like: Any) -> None:
    """Raises ValueError unless a stored leaf of this shape and dtype can stand for `like`."""
    if isinstance(like, str | bytes):
        if saved.dtype != np.uint8 or len(saved.shape) != 1:
            raise ValueError(f"{name} is text, and was saved as {saved.dtype}{list(saved.shape)}")
    elif tuple(saved.shape) != _stored_shape(like):
        raise ValueError(f"{name} is {list(np.shape(like))}, and was saved as {list(saved.shape)}")


def to_read_into(saved: Any, like: Any) -> Any:
    """What Orbax is asked for. It has the saved dtype, since Orbax would cast without a look at the values."""
    is_spread = _is_for_devices(like) and like.sharding is not None and not is_local(like) and not _is_empty(like)
    if not is_spread or jax.dtypes.canonicalize_dtype(saved.dtype) != saved.dtype:
        return np.empty(saved.shape, saved.dtype)
    sharding = home_of(like).sharding
    memories = {memory.kind for device in sharding.addressable_devices for memory in device.addressable_memories()}
    if saved.dtype != _dtype_for(like) and "pinned_host" in memories:  # the devices may have room only for the cast one
        sharding = sharding.with_memory_kind("pinned_host")
    return jax.ShapeDtypeStruct(saved.shape, saved.dtype, sharding=sharding)


def _own_shards(array: Any) -> dict[Any, Any]:
    return {bounds(shard.index, array.shape): shard.data for shard in array.addressable_shards}


def loss_in_cast(name: str, stored: Any, like: Any) -> str:
    """Says which of this host's values `like` can't hold, if there is one."""
    if (dtype := _dtype_for(like)) is None or stored.dtype == dtype:
        return ""
    parts = map(arrays.read, _own_shards(stored).values()) if is_array(stored) else [stored]
    return next(filter(None, (casting.loss_in_cast(name, part, dtype) for part in parts)), "")


def from_stored(name: str, stored: Any, like: Any) -> Any:
    """Gives a leaf that has passed `check_form` and `loss_in_cast` the type, the sharding and the layout of `like`."""
    if _is_for_devices(like) and not _is_empty(like):
        array = _on_devices(stored, _dtype_for(like), home_of(like))
        array = array if is_key(like) else _laid_out(array, like)
        return jax.random.wrap_key_data(array, impl=private.key_impl(like)) if is_key(like) else array
    values = np.array(_whole(stored)) if is_array(stored) else stored
    if isinstance(like, str | bytes):
        data = values.tobytes()[:-1]
        return data.decode("utf-8", "surrogatepass") if isinstance(like, str) else data
    if _is_empty(like):
        if values.tolist() != list(like.shape):
            raise ValueError(f"{name} is {list(like.shape)}, and was saved with another shape")
        is_abstract = isinstance(like, jax.ShapeDtypeStruct)
        return jax.numpy.zeros(like.shape, like.dtype, device=like.sharding) if is_abstract else like
    if not isinstance(like, np.ndarray | np.generic):
        return values.item()
    values = casting.cast(values, like.dtype)
    return values if isinstance(like, np.ndarray) else values[()]


def fill_refs(template: list[Any], restored: list[Any]) -> list[Any]:
    """Each `jax.Ref` among the template's leaves takes its restored array, and then stands in that array's place."""
    uses = Counter(map(id, restored))
    for leaf, array in zip(template, restored):
        if type(leaf) is jax.Ref:  # whose next write would reach another leaf that has the same array
            private.fill_ref(leaf, array if uses[id(array)] == 1 else _laid_out(array.copy(), array))
    return [leaf if type(leaf) is jax.Ref else array for leaf, array in zip(template, restored)]


def _laid_out(array: Any, like: Any) -> Any:
    """A step that was compiled for a layout takes no other. An abstract template may leave the choice open."""
    if is_array(like) and private.chosen_layout(array) == private.chosen_layout(home_of(like)):
        return array
    layout = home_of(like).format.layout
    return jax.device_put(array, Format(layout, array.sharding)) if isinstance(layout, Layout) else array


def _whole(array: Any) -> Any:
    """The array on this host's own devices."""
    if array.is_fully_addressable:
        return array
    if not array.is_fully_replicated:
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))
    return array.addressable_data(0)


def _on_devices(stored: Any, dtype: Any, home: Any) -> Any:
    # Where the template is on no mesh yet, as a count that no step has touched, the array stays as free as it is.
    sharding = home.sharding if getattr(home, "committed", True) else None
    with jax.enable_x64(True):  # or JAX would narrow the values once more
        if not is_array(stored):
            values = casting.cast(stored, dtype)
            if sharding is None:
                return jax.numpy.asarray(values)
            return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index], dtype=dtype)
        if stored.dtype != dtype:
            stored = _cast_on_host(stored, dtype, sharding)
        if sharding is None or stored.sharding == sharding:
            return stored
        return jax.device_put(_whole(stored) if sharding.is_fully_addressable else stored, sharding)


def _cast_on_host(array: Any, dtype: Any, wanted: Any) -> Any:
    """The values are then those that `loss_in_cast` has seen. A device may round otherwise."""
    if wanted is None and not array.committed:
        return jax.numpy.asarray(casting.cast(arrays.read(array), dtype))
    shards = {place: casting.cast(arrays.read(data), dtype) for place, data in _own_shards(array).items()}
    sharding = array.sharding.with_memory_kind(wanted.memory_kind) if wanted else array.sharding
    return jax.make_array_from_callback(array.shape, sharding, lambda at: shards[bounds(at, array.shape)], dtype=dtype)
