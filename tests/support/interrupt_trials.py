"""Training loops with donated buffers, interrupted at a seeded moment and then resumed."""

import os
import random
import re
import signal
import tempfile
import threading
import time

import numpy as np

SETUP = """
import os, time
import jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
everywhere = Mesh(np.array(jax.devices()), ("all",))
def place(value, *spec):
    return jax.make_array_from_callback(value.shape, NamedSharding(everywhere, P(*spec)), lambda i: value[i])
def target(step): return np.float32(step % 7)
def loss(w, goal): return 0.5 * ((w - goal) ** 2).sum()

def update(state, goal):
    value, grad = jax.value_and_grad(loss)(state["w"], goal)
    return {"w": state["w"] - 0.01 * grad, "n": state["n"] + 1}, value
step = jax.jit(update, donate_argnums=0)
alone = jax.jit(lambda s, goal: {"w": s["w"] - 0.01 * (s["w"] - goal), "n": s["n"] + 1}, donate_argnums=0)
def train(state, start, stop):
    for i in range(start, stop):
        state, _ = step(state, target(i))
    return state

class Model(nnx.Module):
    def __init__(self, w): self.w = nnx.Param(w)
def nnx_update(model, optimizer, goal):
    optimizer.update(model, nnx.grad(lambda m: loss(m.w[...], goal))(model))
nnx_step = nnx.jit(nnx_update, donate_argnums=(0, 1))
sgd = optax.sgd(0.01)

def reset():
    global state, model, optimizer
    state = {"w": place(np.arange(32, dtype=np.float32), "all"), "n": place(np.zeros((), np.int32))}
    model = Model(place(np.arange(32, dtype=np.float32), "all"))
    optimizer = nnx.Optimizer(model, sgd, wrt=nnx.Param)
"""
_PLAIN, _NNX = "state['n'], state['w']", "optimizer.step[...], model.w[...]"
_FOR = "for i in range(start, stop):\n    "
# Each shape's loop, and the expression for its step count and weights.
SHAPES = {
    "assigned": (_FOR + "state, l = step(state, target(i))", _PLAIN),
    "late assignment": (_FOR + "new, l = step(state, target(i)); l * 2; state = new", _PLAIN),
    "blocking": (_FOR + "state, l = jax.block_until_ready(step(state, target(i)))", _PLAIN),
    "while": (
        "i = start\nwhile i < stop:\n    new, l = step(state, target(i))\n    i += 1\n    state = new",
        _PLAIN,
    ),
    "inside a function": ("state = train(state, start, stop)", _PLAIN),
    "no collective": (_FOR + "state = alone(state, target(i))", _PLAIN),
    "no collective, and a host that logs": (
        _FOR + "state = alone(state, target(i))\n    if jax.process_index() == 0: float(state['n'] / 2)",
        _PLAIN,
    ),
    "nnx.jit": (_FOR + "nnx_step(model, optimizer, target(i))", _NNX),
    "eager nnx": (_FOR + "nnx_update(model, optimizer, target(i))", _NNX),
}


def expected_weights(steps):
    w = np.arange(32, dtype=np.float32)
    for step in range(steps):
        w = w - np.float32(0.01) * (w - np.float32(step % 7))
    return w


def trial(tpu, shape, seed):
    """Raises AssertionError unless the loop stops whole and resumes to an uninterrupted run's weights."""
    loop, result = SHAPES[shape]
    tpu.run(f"reset(); start, stop = 0, 3\n{loop}\nstart, stop = 3, 10**9")
    with tempfile.TemporaryDirectory() as directory:

        def press():
            while len(os.listdir(directory)) < len(tpu.info.hosts):
                time.sleep(0.002)
            time.sleep(random.Random(seed).uniform(0.02, 0.4))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        threading.Thread(target=press, daemon=True).start()
        try:
            tpu.run(f"os.mkdir(f'{directory}/{{os.getpid()}}')\n{loop}")
            raise AssertionError("the cell was not interrupted")
        except KeyboardInterrupt as interrupt:
            message = str(interrupt)
    rescues = re.findall(r"%tpu (.*)", message)
    assert shape == "inside a function" or not rescues, message
    for rescue in rescues:
        tpu.run(rescue)
    counts = [int(count) for count, _ in tpu.eval(result)]
    assert len(set(counts)) == 1, f"the hosts stopped after {counts} steps"
    tpu.run(f"start, stop = {counts[0]}, {counts[0] + 5}\n{loop}")
    count, weights = tpu.pull(result)
    assert count == counts[0] + 5
    np.testing.assert_allclose(weights, expected_weights(count), rtol=1e-4, atol=1e-4)
