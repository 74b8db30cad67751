"""Starts a run, and follows it."""

from __future__ import annotations

import inspect
import math
import numbers
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tpunb.client.display import frontend
from tpunb.client.display.live import LiveOutput
from tpunb.client.refs import Held, fetch
from tpunb.client.runs import catalog, store
from tpunb.client.runs.run import LiveDashboard, Run
from tpunb.client.session.follow import follow
from tpunb.client.session.session import Session, new_id
from tpunb.model.errors import TpunbError
from tpunb.model.generations import SliceType
from tpunb.protocol.requests import Outcome, Request
from tpunb.run_log.entries import FORMAT, VERSION, DatasetSource
from tpunb.transport.serialization import Parcel, pack


def pack_loop(function: Callable[..., Any], config: Any) -> Parcel:
    name = getattr(function, "__name__", type(function).__name__)
    if not callable(function):
        raise TpunbError(f"A run needs a function, not a {name}.")
    count = len(inspect.signature(function).parameters)
    if count > 1 or (config is not None and not count):
        raise TpunbError(
            f"{name} takes {count} arguments. A training function takes one, its config, or has none of either."
        )
    return pack((function, config), f"({name}, config)").copy()


def dataset_sources(datasets: Mapping[str, Any] | None, dataset_config: Any) -> dict[str, DatasetSource]:
    """`dataset_config` is Ray's DataConfig, or what its `datasets_to_split` takes: "all", or a list of names."""
    datasets = datasets or {}
    to_split = getattr(dataset_config, "_datasets_to_split", "all" if dataset_config is None else dataset_config)
    to_split = list(datasets) if to_split == "all" else to_split
    if not isinstance(to_split, list | tuple | set) or not set(to_split) <= set(datasets):
        raise TpunbError(f"dataset_config must list the datasets to split, among {list(datasets)}, not {to_split!r}.")
    return {name: DatasetSource(*_source(name, data), name in to_split) for name, data in datasets.items()}


def _source(name: str, data: Any) -> tuple[str, Any]:
    if isinstance(data, str):
        return "variable", data
    if callable(data):
        return "function", pack(data, f"the dataset {name!r}").copy()
    if "ray.data" not in sys.modules or not isinstance(data, sys.modules["ray.data"].Dataset):
        raise TpunbError(
            f"The dataset {name!r} is a {type(data).__name__}. Give a ray.data.Dataset or a function that makes "
            "one; for other data, use tpunb.shard_batches."
        )
    if data.has_serializable_lineage():
        return "lineage", data.serialize_lineage()
    # Its rows are in this notebook's Ray, which need not be the slice's.
    return "blocks", pack(list(data.iter_batches(batch_size=None, batch_format="pyarrow")), name).copy()


def create_run(
    name: str | None,
    kind: SliceType,
    simulated: bool,
    tokens_per_step: float | None,
    flops_per_step: float | None,
    slices: int = 1,
    ranks: int | None = None,
) -> tuple[Any, dict[str, Any]]:
    rates = {"tokens_per_step": tokens_per_step, "flops_per_step": flops_per_step}
    for key, value in rates.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise TpunbError(f"{key} must be a positive number, not {value!r}.")
    header = {"format": FORMAT, "version": VERSION, "id": new_id(), "name": "run" if name is None else name}
    header |= {
        "time": time.time(),
        "slice": f"{slices} × {kind.name}" if slices > 1 else kind.name,
        "simulated": simulated,
    }
    header |= {"ranks": ranks or kind.hosts, "hosts": slices * kind.hosts}
    header |= {"peak_flops": slices * kind.chips * kind.generation.bf16_flops}
    return store.create(header | {key: value and float(value) for key, value in rates.items()})


class _RunOutput:
    """The dashboard, with what the hosts print under it."""

    def __init__(self, run: Run, output: LiveOutput | None) -> None:
        self._board, self._output = LiveDashboard(run, with_output=output is None), output

    @property
    def wait(self) -> float:
        return self._output.wait if self._output else 0.1

    def add(self, rank: int | None, record: Any) -> None:
        if self._output:
            self._output.add(rank, record)

    def draw(self, final: bool = False) -> None:
        self._board.draw(final)
        if self._output:
            self._output.draw(final)


def begin(session: Session, path: Any, header: dict[str, Any], *call: Any) -> Run:
    """Makes the `call` that starts the run."""
    try:
        session.remote.call(*call)
    except TpunbError:
        path.unlink()
        raise
    run = Run(path, header, session)
    catalog.follow(run, session)
    run._keep_copying()
    return run


def attend(session: Session, run: Run, background: bool, output: LiveOutput | None) -> tuple[Outcome, bool]:
    if background:
        catalog.unattended[run._id] = run.path, run._history.header
        frontend.write(
            "stdout", f"{run.name} is running in the background. %tpu_watch shows it, and %tpu_stop ends it.\n"
        )
        return Outcome(), False
    return follow(session.remote, run._id, ("read", run._id, 0), _RunOutput(run, output))


def train(
    session: Session, body: dict[str, Any], sources: dict[str, DatasetSource], name: str | None, background: bool,
    retries: int, guard: bool, tokens_per_step: float | None, flops_per_step: float | None,
) -> Run:  # fmt: skip
    if not isinstance(retries, int) or retries < 0:
        raise TpunbError(f"retries must be a whole number from 0 up, not {retries!r}.")
    session.settle()
    if session.before_request:
        session.before_request()
    info = session.info
    path, header = create_run(
        name, info.type, info.simulated, tokens_per_step, flops_per_step, info.slice_count, len(info.hosts)
    )
    args = body | {"run": header["id"], "sources": sources}
    request = Request(header["id"], "train", args, guard=guard, background=background)
    run = begin(session, path, header, "train", request, header, retries)
    if "function" in body:
        result = Held(session, run._id, f"the result of {run.name}", None)
        run._get_result = lambda: fetch(result)
    outcome, interrupted = attend(session, run, background, session.output(None))
    session.values(outcome, interrupted)
    return run
