"""Ten training runs whose step times on TPUs are published, and a transformer that is written from their dimensions.

The figures are from Google's `tpu-recipes` and from MaxText's configurations for v5e and v5p. All rows have SwiGLU,
heads of 128, scanned layers, AdamW and causal attention in a kernel. The last two give only TFLOP/s, and their times
follow from that.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl

HEAD = 128
P = jax.P


class Model(NamedTuple):
    name: str
    width: int
    layers: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int


class Run(NamedTuple):
    model: Model
    type: str
    batch: int
    length: int
    seconds: float
    kept: tuple = ()  # on the device, where it is not computed again
    offloaded: tuple = ()
    model_axis: int = 1
    weights: str = "float32"
    first_moment: str = ""  # the type, if it is not that of the weights
    logit_tiles: int = 1


LLAMA_8B = Model("Llama 3.1 8B", 4096, 32, 32, 8, 14336, 128256)
MISTRAL = Model("Mistral 7B", 4096, 32, 32, 8, 14336, 32000)
LLAMA_70B = Model("Llama 3.1 70B", 8192, 80, 64, 8, 28672, 128256)
LLAMA_405B = Model("Llama 3.1 405B", 16384, 126, 128, 8, 53248, 128256)
MAXTEXT_16B = Model("MaxText 16B", 4096, 32, 64, 64, 28672, 32000)
MAXTEXT_32B = Model("MaxText 32B", 8192, 32, 64, 64, 28672, 32000)
QKV = ("input", "q", "k", "v")
RUNS = (
    Run(LLAMA_8B, "v6e-8", 24, 8192, 3.443, offloaded=(*QKV, "out")),
    Run(LLAMA_8B, "v6e-16", 48, 8192, 3.393, offloaded=(*QKV, "out")),
    Run(LLAMA_8B, "v6e-256", 1024, 8192, 4.546, offloaded=(*QKV, "out")),
    Run(MISTRAL, "v6e-8", 48, 8192, 6.320, offloaded=(*QKV, "out")),
    Run(LLAMA_70B, "v6e-32", 64, 8192, 17.790, offloaded=QKV, weights="bfloat16"),
    Run(LLAMA_70B, "v6e-128", 512, 8192, 34.786, offloaded=QKV),
    Run(LLAMA_70B, "tpu7x-128", 256, 8192, 12.20, kept=(*QKV, "attended"), first_moment="bfloat16"),
    Run(LLAMA_405B, "v5p-1024", 1024, 8192, 131.474, offloaded=("input", "attended", "down"), logit_tiles=4),
    Run(MAXTEXT_16B, "v5e-256", 1536, 2048, 10.0),
    Run(MAXTEXT_32B, "v5p-128", 384, 2048, 7.3, kept=(*QKV, "attended", "out", "gate", "up", "down"), model_axis=4),
)


def _kernel(name, products, inputs, outputs):
    """Stands for a causal attention kernel, and declares its cost. Its body is empty, as it is only ever planned."""
    batch, length, heads, _ = inputs[0].shape
    flops = products * batch * heads * length * length * HEAD  # half of the square, at two FLOPs for each product
    cost = pl.CostEstimate(flops, 0, sum(array.size * array.dtype.itemsize for array in (*inputs, *outputs)))
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in outputs]
    return pl.pallas_call(lambda *refs: None, shapes, cost_estimate=cost, name=name)(*inputs)


@jax.custom_vjp
def _attend(q, k, v):
    return _kernel("attention", 2, (q, k, v), [q])[0]


def _attend_forward(q, k, v):
    attended = checkpoint_name(_attend(q, k, v), "attended")
    return attended, (q, k, v, attended)


_attend.defvjp(_attend_forward, lambda kept, slope: tuple(_kernel("attention_backward", 5, (*kept, slope), kept[:3])))


def _norm(x):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def _rotate(x):
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, HEAD // 2)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def _layer(x, weights):
    shard, split = jax.lax.with_sharding_constraint, P("data", None, "model")
    w = jax.tree.map(lambda array: array.astype(jnp.bfloat16), weights)
    x = checkpoint_name(x, "input")
    q, k, v = (shard(jnp.einsum("btd,dhk->bthk", _norm(x), w[name]), split) for name in "qkv")
    q, k, v = checkpoint_name(_rotate(q), "q"), checkpoint_name(_rotate(k), "k"), checkpoint_name(v, "v")
    attended = jax.shard_map(_attend, in_specs=split, out_specs=split, check_vma=False)(q, k, v)
    x += checkpoint_name(shard(jnp.einsum("bthk,hkd->btd", attended, w["out"]), split), "out")
    gate, up = (checkpoint_name(shard(_norm(x) @ w[name], split), name) for name in ("gate", "up"))
    return x + checkpoint_name(shard((jax.nn.silu(gate) * up) @ w["down"], split), "down"), None


def _loss(run, weights, tokens):
    shard, split = jax.lax.with_sharding_constraint, P("data", None, "model")
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=run.kept,
        names_which_can_be_offloaded=run.offloaded,
        offload_src="device",
        offload_dst="pinned_host",
    )
    x = shard(weights["embed"].astype(jnp.bfloat16)[tokens], split)
    x, _ = jax.lax.scan(jax.checkpoint(_layer, policy=policy), x, weights["layers"])

    def tile_loss(total, tile):
        logits = shard(_norm(tile[0]) @ weights["unembed"].astype(jnp.bfloat16), split).astype(jnp.float32)
        return total - (jax.nn.log_softmax(logits) * jax.nn.one_hot(tile[1], run.model.vocabulary)).sum(), None

    if run.logit_tiles == 1:
        return tile_loss(0.0, (x, tokens))[0]
    tiles = [jnp.stack(jnp.split(array, run.logit_tiles, axis=1)) for array in (x, tokens)]
    return jax.lax.scan(jax.checkpoint(tile_loss), 0.0, tiles)[0]


def _step(run, state, tokens):
    weights, first, second = state
    loss, slopes = jax.value_and_grad(functools.partial(_loss, run))(weights, tokens)
    first = jax.tree.map(lambda m, g: (0.9 * m + 0.1 * g).astype(m.dtype), first, slopes)
    second = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * g * g, second, slopes)
    weights = jax.tree.map(lambda w, m, v: w - 3e-4 * (m / (jnp.sqrt(v) + 1e-8) + 0.1 * w), weights, first, second)
    return (weights, first, second), loss


def training_call(run, mesh):
    """The run's step on a mesh with the axes `data` and `model`, with its abstract arguments already given."""
    jax.set_mesh(mesh)
    model = run.model

    def like(dtype, shape, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))

    def weights(dtype):
        def widening(*size):
            return like(dtype, (model.layers, model.width, *size), None, "data", "model")

        def narrowing(*size):
            return like(dtype, (model.layers, *size, model.width), None, "model", *[None] * len(size[1:]), "data")

        layers = {name: widening(model.heads if name == "q" else model.kv_heads, HEAD) for name in "qkv"}
        layers |= {"gate": widening(model.hidden), "up": widening(model.hidden)}
        return {
            "layers": layers | {"out": narrowing(model.heads, HEAD), "down": narrowing(model.hidden)},
            "embed": like(dtype, (model.vocabulary, model.width), "model", "data"),
            "unembed": like(dtype, (model.width, model.vocabulary), "data", "model"),
        }

    state = weights(run.weights), weights(run.first_moment or run.weights), weights(run.weights)
    step = jax.jit(lambda state, tokens: _step(run, state, tokens), donate_argnums=0)
    return functools.partial(step, state, like("int32", (run.batch, run.length), "data"))


def cell(number):
    """A cell for `tpunb.plan` that ends in the step of one of the runs."""
    return f"from benchmarks.published_runs import RUNS, training_call\ntraining_call(RUNS[{number}], mesh)()"
