"""Runs beside one plain process: the training notebook's model, and runs that lose a host."""

import os

import nbformat
import numpy as np
import pytest

import tpunb
from tests.support import crash_trials, fault_trials
from tests.support.notebooks import NOTEBOOKS
from tests.support.slices import BLOCKS, PRELUDE


def test_the_transformers_losses_match_one_process(cluster):
    notebook = nbformat.read(NOTEBOOKS / "04-training.ipynb", 4)
    model = next(cell.source for cell in notebook.cells if "class Transformer" in cell.source).partition("\n")[2]
    alone = {}
    exec(model.replace("np.array(jax.devices()).reshape(-1, 2)", "np.array(jax.devices()[:1]).reshape(1, 1)"), alone)
    expected = []
    for step in range(5):
        alone["state"], loss, _ = alone["train_step"](alone["state"], alone["rows_of"](step), alone["rate"])
        expected.append(float(loss))
    with tpunb.connect(cluster) as tpu:
        tpu.run(PRELUDE + BLOCKS)
        tpu.run(model.replace('Mesh(np.array(jax.devices()).reshape(-1, 2), ("data", "model"))', "blocks"))
        run = tpu.train("""
batches = batches_from(0)
for step in tpunb.steps(5):
    state, loss, _ = train_step(state, next(batches), rate)
    tpunb.report(loss=loss)
""")
    np.testing.assert_allclose([row["loss"] for row in run.metrics if row["host"] == 1], expected, rtol=1e-4)


def test_a_run_survives_killed_hosts_only_with_retries(cluster, tmp_path):
    with tpunb.connect(cluster) as tpu:
        tpu.run(PRELUDE + fault_trials.SETUP, setup=True)
        fault_trials.trial(tpu, tmp_path, seed=1)
        with pytest.raises(tpunb.HostLostError):
            tpu.train("for step in tpunb.steps(9):\n    if (step, host) == (3, 1): os._exit(1)", name="unlucky")
    assert tpunb.runs()["unlucky"].state == "failed"


def test_a_whole_state_comes_back_from_each_kind_of_crash_and_nothing_outlives_the_release(cluster, tmp_path):
    shared_memory = set(os.listdir("/dev/shm"))
    with tpunb.connect(cluster) as tpu:
        tpu.run(PRELUDE + crash_trials.SETUP, setup=True)
        tpu.protect("state", "twin")
        assert {crash_trials.trial(tpu, tmp_path, seed) for seed in range(6)} == set(crash_trials.MOMENTS)
        assert tpu.protect().nbytes > 1 << 20
    assert set(os.listdir("/dev/shm")) <= shared_memory
