"""Which variables are named as the newest weights."""

import functools
import sys
import textwrap
import weakref
from types import SimpleNamespace

import jax
import pytest

from tpunb.backends.capabilities import Launched
from tpunb.backends.jax import arrays
from tpunb.process.references.statements import stack_at
from tpunb.runtime.frame_variables import name_scopes
from tpunb.runtime.weights.finding import LatestStep, find_weights
from tpunb.runtime.weights.keras import give_models_their_weights

LOOP = """
def train(w):
    initial, count = w + 0, jnp.zeros(())
    for number in range(3):
        if number == 2:
            return look()
{}
"""


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("w, count = step(w, count)", ["w"]),
        ("new, count = step(w, count)\nw = new", ["w"]),
        ("earlier, (w, count) = w, step(w, count)", ["w"]),
        ("grads, _ = step(w, count)\nw = w - grads", ["w"]),
        ("w = jnp.clip(step(w, count)[0], 0, 1)", ["w"]),
        ("new, count = step(w, count)\nif number: return look()\nw = new", ["new"]),
    ],
)
def test_the_variable_that_the_loop_goes_on_with_is_named(tmp_path, body, names):
    latest = LatestStep(Launched("step", (1, 1), True, lambda array: True))

    def step(w, count):
        outputs = w + 1, count + 1
        latest.outputs = list(map(weakref.ref, outputs))
        return outputs

    def look():
        holders = find_weights(SimpleNamespace(arrays=arrays), latest, stack_at(sys._getframe(1))[-1:])
        return [holder.name for holder in holders]

    (path := tmp_path / "loop.py").write_text(LOOP.format(textwrap.indent(body, " " * 8)))
    scope = {"jnp": jax.numpy, "step": step, "look": look}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    assert scope["train"](jax.numpy.zeros(100)) == names


def function_in(module, filename):
    scope = {"__name__": module}
    exec(compile("def train(self, then): return then()", filename, "exec"), scope)
    return scope["train"]


def test_a_librarys_function_leaves_its_name_to_the_users():
    theirs, mine = function_in("brax.ppo", "/site-packages/ppo.py"), function_in("__main__", "mine.py")
    stack = mine(None, lambda: theirs(None, lambda: stack_at(sys._getframe(1))))
    assert list(name_scopes([stack[-3].frame, stack[-1].frame]).values()) == ["train", "brax.ppo.train"]


@pytest.mark.parametrize(("callee", "syncs"), [(None, 1), ("keras.src.callbacks.callback_list", 1), ("loader", 0)])
def test_a_keras_model_gets_its_weights_only_between_two_steps(callee, syncs):
    """In the middle of one, Keras would take the variables for newer than that step's result."""
    synced, fit = [], function_in("keras.src.backend.jax.trainer", "trainer.py")

    def hold():
        give_models_their_weights(stack_at(sys._getframe(1)))

    model = SimpleNamespace(jax_state_sync=lambda: synced.append(1))
    fit(model, functools.partial(function_in(callee, "callee.py"), None, hold) if callee else hold)
    assert len(synced) == syncs
