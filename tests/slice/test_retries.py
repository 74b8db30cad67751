"""Runs that lose a host."""

import pytest

import tpunb
from tests.support import fault_trials
from tests.support.fault_trials import trial


def test_a_run_survives_hosts_killed_mid_save_and_mid_step(tpu, tmp_path):
    tpu.run(fault_trials.SETUP, setup=True)
    trial(tpu, tmp_path, seed=1)


def test_without_retries_a_lost_host_fails_the_run(tpu):
    with pytest.raises(tpunb.HostLostError):
        tpu.train("for step in tpunb.steps(9):\n    if (step, host) == (3, 1): os._exit(1)", name="unlucky")
    assert tpunb.runs()["unlucky"].state == "failed"
