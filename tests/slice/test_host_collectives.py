"""`tpunb.barrier`, `broadcast`, `all_gather` and `reduce`."""

import re

import numpy as np
import pytest

import tpunb


def test_host_collectives(tpu):
    tpu.run("""
tpunb.barrier()
sent = tpunb.broadcast((lambda: 42) if host == 2 else None, src=2)()
gathered = tpunb.all_gather({"host": host})
tree = {"n": host, "a": [np.array([host, -host], np.float32), jnp.bfloat16(host)]}
reduced = {op: tpunb.reduce(tree, op) for op in ("sum", "mean", "avg", "min", "max")}
""")
    assert tpu.eval("sent, gathered") == [(42, [{"host": host} for host in range(4)])] * 4
    assert tpu.eval("tpunb.reduce(2**62 + host)") == [2**64 + 6] * 4
    hosts = np.arange(4)
    for reduced in tpu.eval("reduced"):
        for op, got in reduced.items():
            expected = getattr(np, op.replace("avg", "mean"))
            assert got["n"] == got["a"][1] == expected(hosts)
            assert got["a"][0].tolist() == [expected(hosts), expected(-hosts)]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("if host: tpunb.barrier()", tpunb.DivergenceError, r"about to run tpunb.barrier\(\)"),
        ("tpunb.broadcast(1, src=host % 2)", tpunb.DivergenceError, "src=1"),
        ("tpunb.reduce(np.ones(1 + host))", tpunb.RemoteError, "needs one structure"),
        ("tpunb.reduce(1, 'median')", tpunb.RemoteError, "no reduction 'median'"),
        ("tpunb.reduce(np.ma.array([1, 2], mask=[0, 1]))", tpunb.RemoteError, "of type MaskedArray"),
        ("import pandas; tpunb.reduce({'s': pandas.Series([1])})", tpunb.RemoteError, r"value\['s'\], of type Series"),
        ("tpunb.reduce(x)", tpunb.RemoteError, "already global"),
    ],
)
def test_misused_collectives_fail_and_do_not_hang(tpu, code, error, message):
    with pytest.raises(error, match=message):
        tpu.run(code)


def test_large_values_go_from_host_to_host_and_not_through_the_controller(tpu):
    def peak():
        with open(f"/proc/{tpu._session.controller_pid}/status") as status:
            return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read())[1])

    size, before = 32 * 2**20, peak()
    tpu.run(f"""
mine = np.full({size}, host + 1, np.uint8)
sums = [int(part.sum()) for part in (tpunb.broadcast(mine, src=2), *tpunb.all_gather(mine[: 2**20] if host else 0 * mine[:1]), tpunb.reduce(mine[: 2**20], "max"))]
""")
    assert tpu.eval("sums") == [[3 * size, 0, 2 * 2**20, 3 * 2**20, 4 * 2**20, 4 * 2**20]] * 4
    assert peak() - before < size / 2
