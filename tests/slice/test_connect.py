"""Connecting to a running cluster: what it says when it can't, and what it leaves behind."""

import tpunb
from tests.support.processes import refused


def test_a_wrong_token(cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with refused("needs a token that this notebook lacks"):
        tpunb.connect(cluster)


def test_a_missing_interpreter_leaves_the_slice_free_for_a_connection_with_flags(cluster):
    with refused("No such file.*Check --python"):
        tpunb.connect(cluster, python="/no/such/python")
    with tpunb.connect(cluster, accelerator="TPU-V6E", topology="4x4", env={"JAX_ENABLE_X64": "1"}) as tpu:
        assert tpu.eval("str(__import__('jax').numpy.ones(1).dtype)") == ["float64"] * 4  # JAX reads it on import
