"""`tpunb.submit`. The slower cases are among the system tests."""

import os
import time

import pytest

import tpunb
from tests.support.processes import wait_until


def test_a_notebook_that_holds_the_only_slice_is_told_so(cluster):
    with tpunb.connect(cluster), pytest.raises(tpunb.ConnectError, match="This notebook holds sim-v6e-16"):
        tpunb.submit(lambda: None)


def test_a_job_without_steps_can_be_stopped_and_frees_its_slice(cluster, tmp_path):
    from ray.train import RunConfig

    def loop():
        tpunb.report(seed=os.environ["PYTHONHASHSEED"])
        time.sleep(600)

    run = tpunb.submit(loop, address=cluster, run_config=RunConfig(storage_path=str(tmp_path)), background=True)
    assert wait_until(lambda: run.metrics, 120)[0]["seed"] == "0"
    assert run.stop().state == "stopped"
    tpunb.connect(cluster, timeout=60).disconnect()
