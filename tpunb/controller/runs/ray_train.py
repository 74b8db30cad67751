"""Hands a function to Ray Train's JaxTrainer."""

from __future__ import annotations

import importlib
from typing import Any

import ray

from tpunb.cluster import shipping
from tpunb.cluster.slices import FoundSlice
from tpunb.model.errors import needs_extra
from tpunb.process import starting
from tpunb.run_log.entries import Job
from tpunb.transport.serialization import unpack

# Named, not imported: the controller's layer knows nothing of what runs on hosts.
_JOB, _DATASETS = "tpunb.worker.job", "tpunb.training.datasets"


def fit(job: Job, found: FoundSlice, controller: Any, secret: bytes) -> tuple[bytes | None, str | None]:
    """Blocks until the job ends. Returns Ray's pickled Result, or its error."""
    with needs_extra("train", "tpunb.submit"):
        from ray.train import DataConfig, RunConfig, ScalingConfig
        from ray.train.v2.jax import JaxConfig, JaxTrainer

    install, archive, function = shipping.installer(), starting.archive(), job.function
    data, described = {}, {}
    for key, source in job.sources.items():
        helpers = importlib.import_module(_DATASETS)
        built = helpers.build(key, source, {})
        data[key], counter = helpers.counted(built) if source.split else (built, None)
        described[key] = source.split, counter
    arguments = ray.cloudpickle.dumps((controller, secret, function))

    # These are pickled whole, and tpunb is installed before anything of it is unpickled.
    def prepare() -> None:
        install(*archive)
        importlib.import_module(_JOB).prepare()

    def loop() -> Any:
        return importlib.import_module(_JOB).run(*ray.cloudpickle.loads(arguments), described)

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
    runtime_env["env_vars"] = starting.SAME_HASHES | runtime_env.get("env_vars", {})
    trainer = JaxTrainer(
        loop,
        jax_config=Config(use_tpu=True),
        scaling_config=scaling,
        run_config=run_config,
        datasets=data,
        dataset_config=DataConfig([key for key, source in job.sources.items() if source.split]),
    )
    try:
        return ray.cloudpickle.dumps(trainer.fit()), None
    except ray.train.TrainingFailedError as error:
        return None, str(error)
