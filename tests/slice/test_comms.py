"""`%tpu_comms` on a live slice."""

import pytest

import tpunb
from tests.support.needs import needs_flax
from tests.support.programs import bytes_by_kind


def test_comms_runs_and_donates_nothing_and_names_the_line(tpu):
    tpu.run(
        "@functools.partial(jax.jit, donate_argnums=0)\ndef centre(a):\n    mean = a.mean(0)\n    return a - mean\nw = x + 0"
    )
    (op,) = (view := tpu.comms("centre(w)")).ops
    assert (op.kind, op.axes, op.nbytes, op.count, op.crosses_hosts) == ("all-reduce", ("data",), 8, 1, True)
    assert op.source.source == "mean = a.mean(0)" and "Estimated for a v6e-16" in repr(view) and "<img" in view.html()
    assert tpu.eval("float(centre(w).sum())") == [0.0] * 4
    assert tpu.comms("(lambda a, *, k: a.sum() * k)(x, k=2)").ops
    with pytest.raises(tpunb.TpunbError, match="`x` is not a call"):
        tpu.comms("x")


@needs_flax
def test_comms_of_a_flax_step(tpu):
    tpu.run("from flax import nnx\nclass Net(nnx.Module):\n    def __init__(self): self.w = nnx.Param(x)\nnet = Net()")
    tpu.run("@nnx.jit\ndef total(net): return net.w[...].sum(1)")
    assert bytes_by_kind(tpu.comms("total(net)").ops) == {("all-reduce", ("model",)): 8}
    tpu.run("@nnx.jit\ndef grow(net, by): net.w[...] += by * net.w[...].sum(1, keepdims=True)")
    tpu.run("cached = nnx.cached_partial(grow, net)")
    assert bytes_by_kind(tpu.comms("cached(2)").ops) == {("all-reduce", ("model",)): 8}
