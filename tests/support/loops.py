"""One piece of training in each kind of loop, and a run of it in this process, which needs no cluster."""

import json
import linecache
import os
import pickle
import subprocess
import sys
import textwrap
from unittest import mock

# Each step halves the weights, so step n has the loss 4 ** -n. An evaluation gives a negative number.
COMMON = """
import functools, itertools, time, jax, jax.numpy as jnp, numpy as np, tpunb
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
def ones(*shape):
    return jax.jit(lambda: jnp.ones(shape), out_shardings=jax.NamedSharding(mesh, jax.P("all")))()
def loss_of(w, batch=0.0):
    return (w * w).mean() + 0 * jnp.sum(batch)
def descend(w, batch=0.0):
    loss, gradient = jax.value_and_grad(loss_of)(w, batch)
    return w - gradient * w.size / 4, loss
evaluate = jax.jit(lambda w: -1 - loss_of(w))
w = ones(64)
"""
_MAPPED = """
def on_shards(w):
    return w / 2, jax.lax.pmean((w * w).mean(), "all")
step = jax.shard_map(on_shards, mesh=mesh, in_specs=jax.P("all"), out_specs=(jax.P("all"), jax.P()))
"""
_REF = """
w = jax.new_ref(w)
def in_place(w):
    w[...], loss = descend(w[...])
    return loss
look = jax.jit(lambda w, batch: -1 - loss_of(w[...], batch))
"""
_NNX = """
from flax import nnx
class Model(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(w)
@nnx.jit
def step(model):
    model.w[...], loss = descend(model.w[...])
    return loss
model, look = Model(), nnx.jit(lambda model, batch: -1 - loss_of(model.w[...], batch))
"""
# What comes before the loop, its step, and an evaluation.
KINDS = {
    "jit": ("step = jax.jit(descend, donate_argnums=0)", "w, loss = step(w)", "evaluate(w)"),
    "pmap": (
        "w, step, look = np.ones((jax.local_device_count(), 4), np.float32), jax.pmap(descend), jax.pmap(loss_of)",
        "w, losses = step(w); loss = np.asarray(losses)[0]",
        "-1 - np.asarray(look(w))[0]",
    ),
    "nnx": (_NNX, "loss = step(model)", "look(model, np.ones(999))"),
    "shard_map": (_MAPPED + "step = jax.jit(step)", "w, loss = step(w)", "evaluate(w)"),
    "shard_map outside jit": (_MAPPED, "w, loss = step(w)", "evaluate(w)"),
    "ahead of time": ("step = jax.jit(descend).lower(w).compile()", "w, loss = step(w)", "evaluate(w)"),
    "ref": (_REF + "step = jax.jit(in_place)", "loss = step(w)", "look(w, np.ones(999))"),
    "ref without a result": (
        _REF
        + "loss_ref = jax.new_ref(jax.jit(loss_of)(w[...]))\n@jax.jit\ndef step():\n    loss_ref[...] = in_place(w)",
        "step(); loss = loss_ref",
        "look(w, np.ones(999))",
    ),
    "several shapes": ("step = jax.jit(descend)", "w, loss = step(w, np.ones(1 + i % 3))", "evaluate(w)"),
    "jitted anew": ("", "w, loss = jax.jit(lambda w: descend(w))(w)", "evaluate(w)"),
    "two programs": (
        "gradient_of, update = jax.jit(jax.value_and_grad(loss_of)), jax.jit(lambda w, g: w - g * w.size / 4)",
        "loss, g = gradient_of(w); w = update(w, g)",
        "evaluate(w)",
    ),
    "gradient of the evaluation": (
        "gradient_of, look = jax.jit(jax.value_and_grad(loss_of)), jax.jit(loss_of)",
        "loss, g = gradient_of(w); w = w - g * 16",
        "-1 - look(w)",
    ),
    "scan outside jit": (
        "body = lambda w, _: descend(w)",
        "w, losses = jax.lax.scan(body, w, length=1); loss = losses",
        "evaluate(w)",
    ),
}


def loop_of(kind, steps, before="", after=""):
    setup, step, _ = KINDS[kind]
    return f"{COMMON}{setup}\n{before}\nfor i in {steps}:\n    {step}\n{textwrap.indent(after, '    ')}\n"


def losses(count):
    return {step: 4.0**-step for step in range(count)}


class LoneRank:
    """Runs code as a run's only rank would. It is another process, as tpunb patches JAX."""

    def __init__(self):
        env, pipes = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-m", __name__], env=env, **pipes)

    def run(self, code, track=(), stops_on_nan=False):
        """The run's log. It ends with the `result` that the code has left, its error, and the NaNs that were told."""
        pickle.dump((code, track, stops_on_nan), self.process.stdin)
        self.process.stdin.flush()
        *self.log, self.end = pickle.load(self.process.stdout)
        return self.log


def _serve():
    from tpunb.backends.jax.backend import JaxBackend
    from tpunb.backends.jax.hooks import launching
    from tpunb.guard.request_state import RequestState
    from tpunb.guard.votes import Answer, Boundary, Verdict
    from tpunb.process.frames import starts_requests
    from tpunb.run_log.copies import Copies
    from tpunb.runtime.context import Runtime
    from tpunb.runtime.dead_threads import DeadThreads
    from tpunb.training.recording import recording
    from tpunb.training.step_finder import finding_steps
    from tpunb.training.tracking.paths import parse_all
    from tpunb.training.tracking.tracker import tracking

    votes = mock.Mock(**{"exchange.return_value": Answer(Verdict.GO, boundary=Boundary())})
    runtime = Runtime(JaxBackend(), 0, (0,), votes, mock.Mock(), DeadThreads(), {})
    launching.install()
    runtime.install()

    @starts_requests
    def run(name, code, track, stops_on_nan):
        sent, scope, end = [], {"__name__": "__main__"}, {"nans": [], "error": None}
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        runtime.guard.interrupts.switch(RequestState(name, is_run=True))
        try:
            with recording(runtime, sent.append, Copies.of(None, None), None) as recorder:
                recorder.on_not_finite = (lambda *metric: end["nans"].append(metric[:2])) if stops_on_nan else None
                with tracking(runtime, parse_all(track), stops_on_nan), finding_steps(runtime):
                    exec(compile(code, name, "exec"), scope)
        except Exception as error:
            end["error"] = f"{type(error).__name__}: {error}"
        return [*(json.loads(entry.line) for entry in sent if entry.line), end | {"result": scope.get("result")}]

    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    for number in range(sys.maxsize):
        if not sys.stdin.buffer.peek():
            return
        pickle.dump(run(f"<run {number}>", *pickle.load(sys.stdin.buffer)), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
