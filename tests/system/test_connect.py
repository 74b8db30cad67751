"""Connecting to a running cluster: what it says when it can't, and what it leaves behind."""

import tpunb
from tests.support.kernel import Kernel
from tests.support.processes import refused, slow_python


def test_failed_attempts_leave_the_slice_free(cluster, tmp_path):
    with refused(r"no slice that matches v5p-32. It has sim-v6e-16 \(v6e-16, 4x4, free\)"):
        tpunb.connect(cluster, accelerator="v5p-32", timeout=5)
    with refused("No such file.*Check --python"):
        tpunb.connect(cluster, python="/no/such/python")
    stuck = slow_python(tmp_path, "[ $TPU_WORKER_ID = 2 ] && sleep 600")
    with refused("Starting workers: worker 2 did not finish within 4 s"):
        tpunb.connect(cluster, python=stuck, timeout=4)
    with (
        tpunb.connect(
            cluster, accelerator="TPU-V6E", topology="4x4", env={"GIVEN": "a b", "JAX_ENABLE_X64": "1"}
        ) as tpu,
        Kernel() as other,
    ):
        assert tpu.eval("__import__('os').environ['GIVEN']") == ["a b"] * 4
        assert tpu.eval("str(__import__('jax').numpy.ones(1).dtype)") == ["float64"] * 4  # JAX reads it on import
        assert (
            "sim-v6e-16 (v6e-16) is busy"
            in other.run(f"%tpu_connect --timeout 6 {cluster}", fails=True).error["evalue"]
        )


def test_a_wrong_token(cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with refused("needs a token that this notebook lacks"):
        tpunb.connect(cluster)


def test_a_named_connection_keeps_its_variables_until_it_is_released(cluster, capsys):
    with tpunb.connect(cluster, name="kept") as tpu:
        tpu.run("mine = 10 * tpunb.host_index()")
    with tpunb.connect(cluster, name="kept") as tpu:
        values = tpu.eval("mine")
        assert [found.state for found in tpunb.detect().slices] == ["taken"]
        tpu.disconnect(release=True)
    assert values == [0, 10, 20, 30] and "Reattached" in capsys.readouterr().err
