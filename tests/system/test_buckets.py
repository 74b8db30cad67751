"""`gs://` paths, through the real clients and an emulator of Cloud Storage."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import tpunb
from tests.support import gcs
from tests.support.plain import read_scalars
from tests.support.slices import PRELUDE

X = np.arange(64, dtype=np.float32).reshape(8, 8)
TRAINING = """
checkpoints = tpunb.Checkpoints("gs://bucket/new/run/", every=2, keep=2)
state, start = checkpoints.restore({{"w": x}})
for step in tpunb.steps(start, {stop}):
    state = {{"w": 2 * state["w"] + step}}
    checkpoints.save(step, state)
"""


@pytest.fixture(scope="module")
def bucket():
    with gcs.emulator() as server:
        yield server


@pytest.fixture(scope="module")
def tpu(bucket):
    with tpunb.connect(simulate="v4-16", env=bucket.env) as connected:
        connected.run(PRELUDE, setup=True)
        yield connected


def test_a_training_cell_runs_again_and_goes_on_from_the_bucket(tpu, bucket, tmp_path):
    expected, starts = X, []
    for stop in (2, 4, 6):
        tpu.run(TRAINING.format(stop=stop))
        starts += set(tpu.eval("start"))
    for step in range(6):
        expected = 2 * expected + step
    assert starts == [0, 2, 4] and bucket.names("new/run") == ["3", "5"]
    np.testing.assert_array_equal(tpu.pull("state['w']"), expected)
    bucket.copy_out("new/run", tmp_path)
    like = jax.ShapeDtypeStruct((8, 8), np.float32, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    stored = ocp.CheckpointManager(tmp_path).restore(5, args=ocp.args.StandardRestore({"w": like}))
    np.testing.assert_array_equal(stored["w"], expected)


def test_metrics_are_copied_to_a_bucket(tpu, bucket, tmp_path):
    run = tpu.train("for step in tpunb.steps(3): tpunb.report(loss=step / 2)", tensorboard="gs://bucket/boards")
    bucket.copy_out(f"boards/{run.name}", tmp_path)
    assert read_scalars(tmp_path, "loss") == {0: 0, 1: 0.5, 2: 1}


@pytest.mark.parametrize("place", ["gs://missing/run", "gs://forbidden/run"])
def test_a_bucket_that_cannot_be_written_is_named_before_any_step(tpu, place):
    for code, options in ((f"tpunb.Checkpoints('{place}')", {}), ("", {"tensorboard": place})):
        with pytest.raises(tpunb.RemoteError, match=f"Can't write to {place}. .*service account"):
            tpu.train(f"{code}\nbegan = True", **options)
    assert tpu.eval("'began' in globals()") == [False] * 2


def test_what_takes_no_bucket_says_so_and_makes_no_directory(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPUNB_RUNS", "gs://bucket/a")
    for attempt in (
        lambda: tpu.fetch("/etc/hosts", "gs://bucket/a"),
        lambda: tpu.sync("gs://bucket/a"),
        lambda: tpu.run_script("gs://bucket/a"),
        lambda: tpu.train("pass"),
    ):
        with pytest.raises(tpunb.TpunbError, match="takes a path on a disk, and gs://bucket/a is a URL"):
            attempt()
    assert not list(tmp_path.iterdir())
