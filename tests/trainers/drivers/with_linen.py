"""Flax Linen under pmap. It evaluates on host 0 alone, and prints a dict."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import witness
from flax.training.train_state import TrainState

model = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(1)])


@jax.jit
def error(params, x, y):
    return ((model.apply(params, x) - y) ** 2).mean()


@functools.partial(jax.pmap, axis_name="batch", donate_argnums=0)
def train_step(state, x, y):
    loss, grads = jax.lax.pmean(jax.value_and_grad(error)(state.params, x, y), "batch")
    return state.apply_gradients(grads=grads), loss


def first_replica(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0))[0], tree)


def main():
    devices = jax.local_device_count()
    params = model.init(jax.random.key(0), witness.batch(0)[0])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.01))
    state = jax.tree.map(lambda leaf: np.stack([leaf] * devices), state)
    for step in range(witness.args.steps):
        x, y = witness.batch(step * jax.process_count() + jax.process_index())
        state, loss = train_step(state, x.reshape(devices, -1, 8), y.reshape(devices, -1, 1))
        if jax.process_index() == 0:
            held_out = [error(first_replica(state.params), *witness.batch(1000 + n)) for n in range(3)]
            print({"step": step, "loss": float(first_replica(loss)), "held_out": float(np.mean(held_out))})
        witness.after_step(first_replica(loss))
    witness.finish(state.params)


main()
