"""Connections that outlive their kernel."""

import psutil

import tpunb
from tests.support.kernel import Kernel
from tests.support.processes import survivors, wait_until
from tests.support.slices import PRELUDE
from tpunb.cluster.launch.local import LocalCluster


def test_a_named_simulation_survives_its_kernel_and_is_released_when_idle():
    with Kernel() as first, Kernel() as second, Kernel() as third:
        first.run("%tpu_connect --simulate v4-16 --name test-named --idle 6s")
        first.run(f"%%tpu\n{PRELUDE}")
        (cluster,) = [cluster for cluster in LocalCluster.running() if cluster.name == "test-named"]
        processes = psutil.Process(cluster.node_pids[0]).parent().children(recursive=True)
        assert "in use by another notebook" in second.run("%tpu_connect --name test-named", fails=True).error["evalue"]

        first.run(
            "%%tpu_train --name survivor --background\nfor step in tpunb.steps(None): tpunb.report(n=step); time.sleep(0.01)"
        )
        first.process.kill()
        assert "other settings" in second.run("%tpu_connect --name test-named --env A=1", fails=True).error["evalue"]
        assert "Reattached" in second.run("%tpu_connect --name test-named").text
        assert second.run("%tpu int(x.sum())").lines == ["[hosts 0-1] 2016"]
        assert "survivor: stopped" in second.run("%tpu_stop").text
        last = int(second.run("%tpu_pull step").text)
        assert f"{last + 1} steps" in second.run("%tpu_watch survivor").text
        assert [row["n"] for row in tpunb.runs()["survivor"].metrics if row["host"] == 1] == list(range(last + 1))

        third.run("%tpu_connect --name test-named --takeover")
        assert "has taken this connection over" in second.run("%tpu x = None", fails=True).error["evalue"]
        assert "stays up" in second.run("%tpu_disconnect --release").text
        assert third.run("%tpu int(x.sum())").lines == ["[hosts 0-1] 2016"]

        assert "stays up" in third.run("%tpu_disconnect").text
        assert survivors(processes)
        wait_until(lambda: not survivors(processes) and not cluster.directory.exists(), 30)
