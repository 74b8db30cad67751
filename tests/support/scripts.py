"""A small training script, and what it must compute."""

import numpy as np

# Its step adds 1 to each weight, and has a collective. `--steps -1` never ends.
TRAIN = """
import argparse, itertools, os, time
import jax, jax.numpy as jnp, numpy as np

jax.distributed.initialize()
parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--fail", type=int)
parser.add_argument("--slow", type=int)
parser.add_argument("--until")
args = parser.parse_args()
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), jax.P("all"))
label = "global"

@jax.jit(donate_argnums=0)
def train_step(state, rate):
    return state + rate, state.sum()

def train(state, rate=1.0):
    for step in itertools.islice(itertools.count(), None if args.steps < 0 else args.steps):
        state, loss = train_step(state, rate)
        time.sleep(0.1 if jax.process_index() == args.slow else 0.002)
        assert step != args.fail, "planted"
        if args.until and jax.experimental.multihost_utils.broadcast_one_to_all(os.path.exists(args.until)):
            break
    return state, step

def main():
    label = "of main"
    state = jax.jit(lambda: jnp.arange(16.0), out_shardings=rows)()
    return train(state)

import jax.experimental.multihost_utils
final, last_step = main()
jax.distributed.shutdown()
"""


def weights_after(steps):
    return np.arange(16.0) + steps
