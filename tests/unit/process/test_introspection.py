import jax
import numpy as np
import pytest

from tpunb.process.introspection import describe, kind_of


class Touchy:
    """Must not be touched."""

    def __init__(self):
        self.weights = np.zeros((2, 3), np.int8)

    def __repr__(self):
        pytest.fail("repr ran")

    def __getattr__(self, name):
        pytest.fail(f"{name} was asked for")

    @property
    def shape(self):
        """Launches."""
        pytest.fail("a property ran")

    def __call__(self, batch: "Batch", rate: float = 0.5): ...  # noqa: F821


@jax.jit
def step(state, model=Touchy()):  # noqa: B008
    """One step."""


NAMES = {"model": Touchy(), "step": step, "np": np, "Touchy": Touchy, "x": jax.ShapeDtypeStruct((4,), "int32")}


def test_help_runs_none_of_the_users_code():
    assert describe("model", NAMES) == {
        "Signature": "model(batch: Batch, rate: float = 0.5)",
        "Type": "Touchy",
        "Docstring": "Must not be touched.",
    }
    assert describe("model.shape", NAMES) == {"Type": "property", "Docstring": "Launches."}
    assert describe("model.shape.real", NAMES) == describe("model.other", NAMES) == describe("", NAMES) == {}
    assert describe("step", NAMES)["Signature"] == "step(state, model=<Touchy>)"
    assert describe("step", NAMES)["Docstring"] == "One step."
    assert describe("model.weights", NAMES).items() > {"Shape": "[2, 3]", "Dtype": "int8"}.items()
    assert describe("x", NAMES)["Shape"] == "[4]"


def test_completions_have_kinds():
    kinds = {
        "y = np": "module",
        "f(step": "function",
        "np.sum": "function",
        "Touchy": "class",
        "model": "instance",
        "model.shape": "property",
        "model.weights.reshape": "function",
        "while": "keyword",
        "%time": "magic",
        "model(rate=": "param",
    }
    assert {text: kind_of(text, NAMES) for text in kinds} == kinds
