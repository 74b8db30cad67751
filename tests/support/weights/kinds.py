"""The hosts' side: weights of each kind, which hold one number throughout. This file is synced to them."""

import functools
import sys
import time

import jax
import numpy as np

_add = jax.jit(lambda array, rate: array + rate)
_add_donating = jax.jit(lambda array, rate: array + rate, donate_argnums=0)


@functools.cache
def _optimizer():
    import optax

    return optax.identity()


def make(kind, size, number):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("all",)), jax.P("all"))
    array = jax.make_array_from_callback((size,), sharding, lambda index: np.full(size, number, np.float32)[index])
    if kind == "TrainState":
        from flax.training.train_state import TrainState

        return TrainState.create(apply_fn=None, params=array, tx=_optimizer())
    if kind == "NNX":
        from flax import nnx

        return nnx.Dict(w=nnx.Param(array))
    return jax.new_ref(array) if kind == "Ref" else {kind: array}


def _open(value):
    if isinstance(value, dict):
        return next(iter(value.items()))
    if isinstance(value, jax.Ref):
        return "Ref", value[...]
    return ("TrainState", value.params) if hasattr(value, "params") else ("NNX", value.w.get_value())


def bump(value, rate=1.0):
    kind, array = _open(value)
    if kind == "Ref":
        value[...] = _add(array, rate)
    elif kind == "NNX":
        value.w.set_value(_add(array, rate))
    elif kind == "TrainState":
        return value.replace(params=_add(array, rate), step=jax.numpy.asarray(value.step))
    else:
        return {kind: (_add_donating if kind == "donated" else _add)(array, rate)}
    return value


def advance(value, rate):
    """A step. The count is kept where a script's fresh import of this module finds it too."""
    value = bump(value, rate)
    sys.steps_made += 1
    time.sleep(0.002)
    return value


def describe(variables, prefixes):
    """The kind, size and number of each variable with such a name, or None for one that was donated."""
    found = {}
    for name in sorted(name for name in variables if name.startswith(prefixes)):
        kind, array = _open(variables[name])
        if isinstance(array, jax.Array) and array.is_deleted():
            found[name] = None
        else:
            parts = [shard.data for shard in array.addressable_shards] if isinstance(array, jax.Array) else [array]
            found[name] = kind, len(array), *np.unique(np.concatenate(parts)).tolist()
    return found
