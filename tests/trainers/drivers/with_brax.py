"""Brax's PPO, whose step is a pmap of a whole epoch. Host 0 alone evaluates, and writes for TensorBoard."""

import jax
import numpy as np
import witness
from brax import envs
from brax.io import metrics
from brax.training.agents.ppo import train as ppo


def put_replicated(tree, devices):
    rows = jax.NamedSharding(jax.sharding.Mesh(devices, ("device",)), jax.P("device"))
    return jax.tree.map(lambda leaf: jax.device_put(np.stack([leaf] * len(devices)), rows), tree)


def progress(step, values):
    writer.write_scalars(step, values)
    if "training/total_loss" in values:
        witness.after_step(values["training/total_loss"])


jax.device_put_replicated = put_replicated  # which Brax 0.14 calls, and JAX 0.10 has removed
with metrics.Writer(f"{witness.args.notes}.{jax.process_index()}") as writer:
    _, params, _ = ppo.train(
        envs.get_environment("fast"),
        num_timesteps=128 * witness.args.steps,
        num_evals=witness.args.steps + 1,
        episode_length=16,
        num_envs=16,
        num_eval_envs=8,
        batch_size=16,
        num_minibatches=2,
        unroll_length=4,
        num_updates_per_batch=1,
        progress_fn=progress,
    )
witness.finish(params[1])
