"""Programs whose collectives are known by reasoning. Each cell ends in its call, on a 4 x 4 mesh."""

PRELUDE = """
import jax, jax.numpy as jnp, numpy as np
from jax import lax
P = jax.P
jax.config.update("jax_default_matmul_precision", "highest")  # or the TPU would send bf16
mesh = jax.sharding.Mesh(np.array(jax.devices()[:16]).reshape(4, 4), ("data", "model"))
def like(shape, *spec): return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, P(*spec)))
def jit(f, *spec): return jax.jit(f, out_shardings=jax.NamedSharding(mesh, P(*spec)))
def each(f, spec, out): return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=out, check_vma=False))
def turn(x): return lax.ppermute(jnp.sin(x), "model", [(n, (n + 1) % 4) for n in range(4)])
"""

# The call, and for each (kind, axes) the bytes of all its results on one device.
KNOWN = {
    "data parallel": (
        "jit(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()))(like((128, 256)), like((512, 128), 'data'))",
        {("all-reduce", ("data",)): 128 * 256 * 4},
    ),
    "tensor parallel": (
        "jit(lambda x, a, b: jnp.tanh(x @ a) @ b)(like((64, 128)), like((128, 512), None, 'model'), like((512, 128), 'model'))",
        {("all-reduce", ("model",)): 64 * 128 * 4},
    ),
    "fsdp": (
        "each(jax.grad(lambda w, x: jnp.tanh(x @ lax.all_gather(w, 'data', tiled=True)).sum()), P('data'), P('data'))"
        "(like((512, 256), 'data'), like((64, 512), 'data'))",
        {("all-gather", ("data",)): 512 * 256 * 4, ("reduce-scatter", ("data",)): 128 * 256 * 4},
    ),
    "experts": (
        "jit(lambda x: x + 1, None, 'model')(like((512, 1024), 'model'))",
        {("all-to-all", ("model",)): 512 * 256 * 4},
    ),
    "a ring in nested loops": (
        "each(lambda x: lax.fori_loop(2, 7, lambda _, x: lax.scan(lambda x, _: (turn(x), None), x, length=3)[0], x), "
        "P('model'), P('model'))(like((32, 128), 'model'))",
        {("collective-permute", ("model",)): 5 * 3 * 8 * 128 * 4},
    ),
    "a tuple over both axes": (
        "jit(lambda a, b: (a.sum(0), b.sum(0)))(like((16, 128), ('data', 'model')), like((16, 256), ('data', 'model')))",
        {("all-reduce", ("data", "model")): (128 + 256) * 4},
    ),
}


def bytes_by_kind(ops):
    found = {}
    for op in ops:
        found[op.kind, op.axes] = found.get((op.kind, op.axes), 0) + op.nbytes * op.count
    return found
