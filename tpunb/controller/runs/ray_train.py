"""Hands a function to Ray Train's JaxTrainer."""

from __future__ import annotations

import importlib
from typing import Any

import ray

from tpunb.cluster import shipping, synced_code
from tpunb.cluster.slices import FoundSlice
from tpunb.model.errors import needs_extra
from tpunb.model.hosts import Address
from tpunb.process import source
from tpunb.process.entry_points import JOB_WORKER
from tpunb.process.environment import SAME_HASHES
from tpunb.protocol.runs import Job
from tpunb.transport.identity import Identity
from tpunb.transport.serialization import unpack


class JobFailed(Exception):
    """Holds Ray Train's own account of a job's failure."""


def fit(job: Job, found: FoundSlice, controller: Address, identity: Identity) -> bytes:
    """Blocks until the job ends. Returns Ray's `Result`, pickled."""
    with needs_extra("train", "tpunb.submit"):
        from ray.train import DataConfig, RunConfig, ScalingConfig
        from ray.train.v2.jax import JaxConfig, JaxTrainer
    from tpunb.training import datasets  # late, as it would slow the start of every controller

    if job.code:
        synced_code.install(job.code)
        synced_code.send_with_datasets(lambda: job.code)
    data, described = {}, {}
    for name, recipe in job.sources.items():
        built = datasets.build(name, recipe, {})
        data[name], counter = datasets.counted(built) if recipe.split else (built, None)
        described[name] = recipe.split, counter
    install, archive, module = shipping.installer(), source.archive(), JOB_WORKER.module
    arguments = ray.cloudpickle.dumps((controller, identity, found.type, job.function, job.code, job.copies))

    # Ray pickles these two whole. They refer to nothing of tpunb's but by name, as the first is what installs it.
    def prepare() -> None:
        install(*archive)
        importlib.import_module(module).prepare()

    def loop() -> Any:
        return importlib.import_module(module).run(*ray.cloudpickle.loads(arguments), described)

    class Backend(JaxConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(prepare)
            super().on_start(worker_group, backend_config)

    class Config(JaxConfig):
        backend_cls = Backend

    kind = found.type
    scaling = ScalingConfig(
        use_tpu=True,
        topology=kind.topology_name,
        accelerator_type=f"TPU-{kind.generation.ray_name.upper()}",
        num_workers=kind.hosts,
        resources_per_worker={"TPU": int(found.nodes[0].resources["TPU"])},
    )
    run_config = unpack(job.run_config, "run_config") or RunConfig()
    runtime_env = run_config.worker_runtime_env = dict(run_config.worker_runtime_env or {})
    runtime_env["env_vars"] = SAME_HASHES | runtime_env.get("env_vars", {})
    trainer = JaxTrainer(
        loop,
        jax_config=Config(use_tpu=True),
        scaling_config=scaling,
        run_config=run_config,
        datasets=data,
        dataset_config=DataConfig([name for name, recipe in job.sources.items() if recipe.split]),
    )
    try:
        return ray.cloudpickle.dumps(trainer.fit())
    except ray.train.TrainingFailedError as error:
        raise JobFailed(str(error)) from None
