"""Connections that outlive their kernel."""

import shutil
import subprocess
import sys

import psutil
import pytest

import tpunb
from tests.support import REPOSITORY
from tests.support.kernel import Kernel
from tests.support.processes import survivors, wait_until
from tests.support.scripts import TRAIN
from tests.support.slices import PRELUDE
from tpunb.cluster.local.local_cluster import LocalCluster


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


def test_the_handles_of_a_notebook_that_has_left_or_died_are_freed(cluster):
    def held():
        return [name for name in tpu.memory().variables if "handles" in name]

    make = "tpu.ref('__import__(\"jax\").numpy.ones(2**20)')"
    try:
        with tpunb.connect(cluster, name="handles") as tpu:
            handle = eval(make)
            assert held() and handle.shape
        code = f"import os, tpunb; tpu = tpunb.connect('{cluster}', name='handles'); handle = {make}; os._exit(0)"
        subprocess.run([sys.executable, "-c", code], check=True)
        with tpunb.connect(cluster, name="handles") as tpu:
            assert not held()
    finally:
        tpunb.connect(cluster, name="handles").disconnect(release=True)


@pytest.mark.parametrize("can_say_its_build", [True, False])
def test_a_connection_of_another_version_is_refused_plainly_and_can_be_released(cluster, tmp_path, can_say_its_build):
    shutil.copytree(REPOSITORY / "tpunb", tmp_path / "tpunb")
    (tmp_path / "tpunb" / "version.py").write_text('__version__ = "0.0.7"')
    if not can_say_its_build:  # as the first release can't
        shipping = tmp_path / "tpunb" / "cluster" / "shipping.py"
        shipping.write_text(shipping.read_text().replace("tpunb_build", "other_name"))
    code = f"import tpunb; tpu = tpunb.connect('{cluster}', name='old'); print(*(h.pid for h in tpu.info.hosts))"
    workers = [
        psutil.Process(int(pid)) for pid in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split()
    ]
    theirs = r"tpunb 0\.0\.7" if can_say_its_build else "an earlier version of tpunb"
    with pytest.raises(tpunb.ConnectError, match=f"'old' was started by {theirs}.*%tpu_disconnect --release") as caught:
        tpunb.connect(cluster, name="old")
    assert len(survivors(workers)) == 4
    if can_say_its_build:
        caught.value.release()
    else:
        with Kernel() as kernel:
            kernel.run(f"%tpu_connect --name old {cluster}", fails=True)
            assert "Released the connection 'old'" in kernel.run("%tpu_disconnect --release").text
    wait_until(lambda: not survivors(workers))


def test_a_named_job_gets_synced_code_and_outlives_its_kernel(tmp_path, monkeypatch):
    (tmp_path / "lib.py").write_text("def square(n): return n * n")
    job = f"""
import os, time, tpunb
def loop():
    import lib
    for step in tpunb.steps(3):
        tpunb.report(square=lib.square(step))
        while not os.path.exists("{tmp_path}/go"): time.sleep(0.05)
run = tpunb.submit(loop, simulate="v6e-4", name="overnight", background=True)
while not run.metrics: time.sleep(0.1)
"""
    monkeypatch.setenv("TPUNB_RUNS", str(tmp_path / "runs"))
    with Kernel(cwd=tmp_path) as kernel:
        kernel.run("%tpu_connect --simulate v6e-4 --separate-disks")
        # On one host, which has no guard, steps are recognised too.
        (tmp_path / "train.py").write_text(TRAIN)
        assert "6 steps" in kernel.run("%tpu_run train.py --steps 6").text
        kernel.run(job)
    (tmp_path / "go").touch()
    run = tpunb.runs()["overnight"].wait()
    assert run.state == "finished" and [row["square"] for row in run.metrics] == [0, 1, 4]
    wait_until(lambda: not [cluster for cluster in LocalCluster.running() if (cluster.name or "").startswith("job-")])
