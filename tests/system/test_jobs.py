"""`tpunb.submit`."""

import os
import time

import pytest

import tpunb
from tests.support.processes import wait_until


def test_a_job_with_data_a_runtime_environment_and_a_failure(cluster, tmp_path):
    from ray.train import FailureConfig, RunConfig

    def numbers():
        import ray.data

        return ray.data.range(34)

    def loop(config):

        import jax
        import ray.train

        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
        assert sorted(device.coords for device in jax.devices()) == [[x, y, 0] for x in range(4) for y in range(4)]
        checkpoints = tpunb.Checkpoints(tmp_path / "checkpoints")
        total, start = checkpoints.restore(jax.jit(lambda: jax.numpy.zeros(16), out_shardings=rows)())
        for step in tpunb.steps(start, 4):
            if step == 2 and start == 0:
                checkpoints.wait()
                assert tpunb.host_index() != 1, "a passing fault"
            for batch in tpunb.shard_batches(tpunb.dataset("train").iter_batches(batch_size=4), rows):
                total += batch["id"] >= 0
            checkpoints.save(step, total)
            tpunb.report(seen=total.sum(), hosts=tpunb.reduce(1))
        print("ranks:", tpunb.all_gather(tpunb.rank()))
        os.makedirs(directory := tmp_path / f"final-{tpunb.rank()}")
        result = {"scale": config["scale"] * int(os.environ["FACTOR"])}
        ray.train.report(result, ray.train.Checkpoint.from_directory(directory))

    run_config = RunConfig(
        "job",
        str(tmp_path / "results"),
        failure_config=FailureConfig(max_failures=1),
        worker_runtime_env={"env_vars": {"FACTOR": "7"}},
    )
    run = tpunb.submit(loop, {"scale": 3}, {"train": numbers}, address=cluster, run_config=run_config)
    assert (run.name, run.state, run.result.metrics) == ("job", "finished", {"scale": 21})
    rows = [row for row in run.metrics if row["host"] == 3]
    assert [(row["step"], row["seen"], row["hosts"]) for row in rows[:-1]] == [(n, 32 * (n + 1), 4) for n in range(4)]
    assert rows[-1]["scale"] == 21
    was = run.provenance
    assert was.flags == {"config.scale": "3"} and "a passing fault" in str(was.source) and "jax" in was.packages
    board = repr(run.dashboard())
    assert "[hosts 0-3] ranks: [0, 1, 2, 3]" in board and "Retry 1" in board and "2 of 34 rows" in board


def test_a_job_is_guarded_too(cluster, tmp_path):
    from ray.train import RunConfig

    def loop():
        if tpunb.rank():
            tpunb.barrier()

    with pytest.raises(tpunb.DivergenceError, match="hosts 1-3: about to run tpunb.barrier"):
        tpunb.submit(loop, address=cluster, run_config=RunConfig(storage_path=str(tmp_path)))


def test_a_report_to_ray_that_one_worker_makes_alone_is_refused(cluster, tmp_path):
    import ray.train

    def loop():
        if tpunb.rank() == 0:  # as Ray's own examples do, with a checkpoint on one side
            ray.train.report({"step_done": 1})
        else:
            ray.train.report({"step_done": 1})
        if tpunb.rank() == 0:
            ray.train.report({"step_done": 2})

    with pytest.raises(tpunb.DivergenceError, match=r"host 0: about to wait for ray.train.report\(\)"):
        tpunb.submit(loop, address=cluster, run_config=ray.train.RunConfig(storage_path=str(tmp_path)))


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
