"""An ordinary Flax NNX script. It knows nothing of tpunb."""

import os
import time

import grain
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, flags, logging
from flax import nnx
from tensorboardX import SummaryWriter

FLAGS = flags.FLAGS
flags.DEFINE_string("workdir", None, "Where checkpoints and logs go.", required=True)
flags.DEFINE_integer("steps", 10, "The step to end at.")
flags.DEFINE_integer("save_every", 5, "The steps between checkpoints.")
flags.DEFINE_string("slow_until", None, "Steps are slow until this file exists.")


class Model(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.relu(self.first(x)))[:, 0]


@nnx.jit
def train_step(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(lambda model: ((model(batch["x"]) - batch["y"]) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def example(index):
    x = np.random.default_rng(index).normal(size=8).astype(np.float32)
    return {"x": x, "y": np.sin(x).sum()}


def main(_):
    jax.distributed.initialize()
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    rows, whole = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    both = {"model": model, "optimizer": optimizer}
    nnx.update(both, jax.device_put(nnx.state(both), whole))

    options = ocp.CheckpointManagerOptions(save_interval_steps=FLAGS.save_every)
    manager = ocp.CheckpointManager(os.path.join(FLAGS.workdir, "checkpoints"), options=options)
    start = manager.latest_step() or 0
    if start:
        nnx.update(both, manager.restore(start, args=ocp.args.StandardRestore(nnx.state(both))))
    logging.info("Starting at step %d.", start)

    mine = grain.MapDataset.range(4096).shuffle(seed=0).repeat()[jax.process_index() :: jax.process_count()]
    batches = mine.map(example).batch(16)[start:].to_iter_dataset(grain.ReadOptions(2, 4))
    writer = SummaryWriter(os.path.join(FLAGS.workdir, "logs")) if jax.process_index() == 0 else None
    for step, batch in zip(range(start + 1, FLAGS.steps + 1), batches):
        loss = train_step(model, optimizer, jax.make_array_from_process_local_data(rows, batch))
        if writer:
            writer.add_scalar("train/loss", float(loss), step)
        manager.save(step, args=ocp.args.StandardSave(nnx.state(both)))
        if manager.reached_preemption(step):
            break
        if FLAGS.slow_until and not os.path.exists(FLAGS.slow_until):
            time.sleep(0.2)
    manager.close()
    jax.distributed.shutdown()


if __name__ == "__main__":
    jax.config.config_with_absl()
    app.run(main)
