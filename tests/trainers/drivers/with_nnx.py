"""Flax NNX, whose step returns only the loss. The loss is shown in a tqdm bar."""

import jax
import optax
import witness
from flax import nnx
from tqdm import trange

mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))


@nnx.jit
def train_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(8, 16, rngs=rngs), nnx.relu, nnx.Linear(16, 1, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
for step in (bar := trange(witness.args.steps, mininterval=0)):
    loss = train_step(model, optimizer, *jax.device_put(witness.batch(step), jax.NamedSharding(mesh, jax.P("data"))))
    bar.set_postfix(loss=f"{loss:.5f}")
    witness.after_step(loss)
witness.finish(nnx.state(model, nnx.Param))
