"""Attempts to connect that have to wait out a deadline."""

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
        tpunb.connect(cluster, accelerator="TPU-V6E", topology="4x4", env={"GIVEN": "a b"}) as tpu,
        Kernel() as other,
    ):
        assert tpu.eval("__import__('os').environ['GIVEN']") == ["a b"] * 4
        assert (
            "sim-v6e-16 (v6e-16) is busy"
            in other.run(f"%tpu_connect --timeout 6 {cluster}", fails=True).error["evalue"]
        )
