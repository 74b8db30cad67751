"""`tpunb.submit`: the same function, as a Ray Train job."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from tpunb.client import connect
from tpunb.client.display.progress import Progress
from tpunb.client.runs import starting
from tpunb.client.runs.run import Run
from tpunb.client.session import connector
from tpunb.model.errors import Interrupted, TpunbError, needs_extra
from tpunb.model.units import parse_duration
from tpunb.run_log.entries import Job
from tpunb.transport.serialization import pack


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
) -> Run:
    """Runs `fn` under Ray Train's JaxTrainer on a free slice. The Run's `.result` is Ray's Result.

    The cluster is `address`, else the connected one, else the one that `connect` would choose.
    """
    with needs_extra("train", "tpunb.submit"):
        if importlib.util.find_spec("pyarrow") is None:
            raise ModuleNotFoundError(name="pyarrow")
    wanted = connector.which_slice(accelerator if simulate is None else simulate, topology, simulate is not None)
    wanted = dataclasses.replace(wanted, timeout=None if timeout is None else parse_duration(timeout))
    own_slice = None
    if simulate is None and (held := connect.current_place()) and address in (None, held[0]):
        address, own_slice = held
    sources = starting.dataset_sources(datasets, dataset_config)
    job = Job(starting.pack_loop(fn, config), sources, pack(run_config, "run_config").copy(), wanted, own_slice)
    progress = Progress("Submitting")
    with contextlib.ExitStack() as undo:
        session, _, _ = connector.Connector(wanted, False, progress, undo).attach(
            address, wanted.type if simulate else None
        )
        progress.stage("Finding a free slice")
        found = session.remote.call("job_slice", job, patience=60 + (wanted.timeout or 0), at_once=False)
        progress.clear()
        name = getattr(run_config, "name", None) if name is None else name
        path, header = starting.create_run(name, found.type, found.simulated, tokens_per_step, flops_per_step)
        run = starting.begin(session, path, header, "job", job, found, header)

        def collect() -> None:
            result = session.remote.call("read", run._id, 0, 0)[2].value
            run._get_result = lambda: result and pickle.loads(result)
            if background:
                session.close(release=True)

        run._on_end = collect
        outcome, interrupted = starting.attend(session, run, background, None)
        if background:
            undo.pop_all()
    if interrupted:
        raise Interrupted(f"Stopped {run.name} at the end of a step.")
    if isinstance(outcome.error, TpunbError):
        raise outcome.error
    return run
