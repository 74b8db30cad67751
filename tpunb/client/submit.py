"""`tpunb.submit`: the same function, as a Ray Train job."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any

from tpunb.client.connect import current_connection
from tpunb.client.display.progress import Progress
from tpunb.client.runs import describing, jobs, starting
from tpunb.client.runs.run import Run
from tpunb.client.session.connector import Connector, which_slice
from tpunb.client.sync import syncing
from tpunb.model.errors import Interrupted, needs_extra
from tpunb.model.units import parse_duration
from tpunb.protocol.requests import new_id
from tpunb.protocol.runs import FindJobSlice, Job, StartJob
from tpunb.provenance.sources import SyncedFiles
from tpunb.run_log.copies import Copies
from tpunb.transport.serialization import pack

_KEPT_SECONDS = 7 * 24 * 3600.0  # how long a finished job's log waits for a notebook; it holds no slice meanwhile


def submit(
    fn: Callable[..., Any],
    config: Any = None,
    datasets: Mapping[str, Any] | None = None,
    *,
    address: str | None = None,
    simulate: str | None = None,
    accelerator: str | None = None,
    topology: str | None = None,
    dataset_config: Any = None,
    run_config: Any = None,
    name: str | None = None,
    background: bool = False,
    timeout: str | float | None = None,
    tokens_per_step: float | None = None,
    flops_per_step: float | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    wandb: str | None = None,
) -> Run:
    """Runs a training function as a Ray Train job, with `JaxTrainer`, on a slice that is free.

    The job gets the code that is synced to the present connection, as it is now.

    Args:
        fn: The training function. It takes no argument, or one, which is `config`.
        config: The value to call `fn` with.
        datasets: Ray datasets by name, or functions that make them on the cluster. `tpunb.dataset` gives a host's part.
        address: The Ray cluster. With None it is the connected one, or else the one that `tpunb.connect` would choose.
        simulate: A slice type to simulate with CPU devices on this machine, such as `"v6e-16"`.
        accelerator: Take only a slice of this type or generation.
        topology: Take only a slice of this shape.
        dataset_config: The names of the datasets to split among the hosts, or Ray's `DataConfig`. With None, all are
            split.
        run_config: Ray Train's `RunConfig`, for its storage and its retries.
        name: The name to store the run under. With None it is that of `run_config`, or else `run`.
        background: Whether to return at once, and not at the job's end. If the job also has a `name`, it outlives this
            process, and `tpunb.runs()` leads back to it.
        timeout: How long to wait for a free slice, in seconds or as text such as `"10m"`.
        tokens_per_step: The tokens in one step, with which the dashboard shows throughput.
        flops_per_step: The floating-point operations in one step, with which the dashboard shows utilisation.
        tensorboard: A directory on host 0, or a `gs://` path, to which host 0's metrics are copied for TensorBoard.
        wandb: The Weights & Biases project to which host 0's metrics are copied.

    Returns:
        The run. Its `result` is Ray Train's `Result`.

    Raises:
        ConnectError: No slice is free.
        RemoteError: The function raised an exception, or the job failed.

    Example:
        run = tpunb.submit(loop, {"steps": 1000}, accelerator="v6e-16")
    """
    with needs_extra("train", "tpunb.submit"):
        if importlib.util.find_spec("pyarrow") is None:
            raise ModuleNotFoundError(name="pyarrow")
    options = which_slice(accelerator if simulate is None else simulate, topology, simulate is not None)
    options = dataclasses.replace(options, timeout=None if timeout is None else parse_duration(timeout))
    own_slice, connection = None, current_connection()
    if simulate is None and connection and address in (None, connection.address):
        address, own_slice = connection.address, connection.tpu.info.name
    sources = starting.dataset_sources(datasets, dataset_config)
    run_id = new_id()
    if background and name is not None:
        options = dataclasses.replace(options, name=f"job-{run_id}", idle=options.idle if simulate else _KEPT_SECONDS)
    name = getattr(run_config, "name", None) if name is None else name  # Ray makes one up, so this one doesn't count
    watcher = syncing.watcher_of(connection.tpu._session) if connection else None
    code = watcher.code() if watcher else None
    loop, packed_config = starting.pack_loop(fn, config), pack(run_config, "run_config").copy()
    job = Job(loop, sources, packed_config, options, Copies.of(tensorboard, wandb), code)
    own = {"name": name, "background": background, "tokens_per_step": tokens_per_step, "flops_per_step": flops_per_step}
    own |= {"tensorboard": job.copies.tensorboard, "wandb": wandb}
    synced = watcher.files(for_job=True) if watcher else SyncedFiles({}, ())
    first_lines = describing.first_lines((fn, config), own, synced, "tpunb.submit")
    progress = Progress("Submitting")
    with contextlib.ExitStack() as undo:
        attached = Connector(options, False, progress, undo).attach(address, options.type if simulate else None)
        session = attached.session
        progress.stage("Finding a free slice")
        found = session.remote.call(
            FindJobSlice(options, own_slice), patience=60 + (options.timeout or 0), is_slow=True
        )
        progress.clear()
        where = {"connection": options.name, "address": None if session.cluster else attached.address}
        path, header = starting.create_run(
            run_id, name, found.type, found.simulated, tokens_per_step, flops_per_step, job=options.name and where
        )
        job = dataclasses.replace(job, copies=job.copies.for_run(header))
        run = starting.begin(session, path, header, StartJob(job, found, header, first_lines))
        jobs.collect_at_end(run, session, then_release=background)
        if options.name and session.cluster:
            session.cluster.hand_to(session.controller_pid)
        ending = starting.attend(session, run, background, None)
        if background:
            undo.pop_all()
    if ending.interrupted:
        raise Interrupted(f"Stopped {run.name} at the end of a step.")
    if ending.outcome.error:
        raise ending.outcome.error
    return run
