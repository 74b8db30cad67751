"""Equinox, which donates everything. The loss goes to absl's log."""

import equinox as eqx
import jax
import optax
import witness
from absl import app, logging

optimizer = optax.adam(0.01)


@eqx.filter_jit(donate="all")
def train_step(model, moments, x, y):
    loss, grads = eqx.filter_value_and_grad(lambda model: ((jax.vmap(model)(x) - y) ** 2).mean())(model)
    updates, moments = optimizer.update(grads, moments)
    return eqx.apply_updates(model, updates), moments, loss


def main(_):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    model = eqx.nn.MLP(8, 1, 16, 1, key=jax.random.key(0))
    moments = optimizer.init(eqx.filter(model, eqx.is_array))
    for step in range(witness.args.steps):
        x, y = jax.device_put(witness.batch(step), jax.NamedSharding(mesh, jax.P("data")))
        model, moments, loss = train_step(model, moments, x, y)
        logging.info("step %d: loss=%.5f", step, loss)
        witness.after_step(loss)
    witness.finish(eqx.filter(model, eqx.is_array))


app.run(main, argv=["with_equinox"])
