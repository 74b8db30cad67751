"""A search of all meshes for a Llama-style 8B step on 256 chips, beside compiling one of them whole on the CPU."""

import time

import tpunb

MODEL = """
import json, pathlib, jax, jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec as P
jax.set_mesh(mesh)
cells = json.loads(pathlib.Path("notebooks/05-planning.ipynb").read_text())["cells"]
exec(next("".join(cell["source"][1:]) for cell in cells if "def make_step" in "".join(cell["source"])))
train_step, batch = make_step(P("data", None, "model")), abstract((256, 2049), P("data"), jnp.int32)
"""


def timed(code, mesh):
    start = time.perf_counter()
    return tpunb.plan("v6e-256", code, mesh), time.perf_counter() - start


search, seconds = timed(f"{MODEL}train_step(state, batch)", "data=-1,model=-1")
_, alone = timed(f"{MODEL}train_step(state, batch)", search.best.mesh.shape)
_, whole = timed(f"{MODEL}train_step.lower(state, batch).compile()\ntrain_step(state, batch)", search.best.mesh.shape)
print(search)
print(f"The search: {seconds:.1f} s for {len(search)} plans, with {len(search.ruled_out)} meshes ruled out.")
print(f"One plan: {alone:.1f} s. Compiling that mesh whole on the CPU: {whole - alone:.1f} s more.")
