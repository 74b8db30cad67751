"""Starts a run, and follows it."""

from __future__ import annotations

import dataclasses
import inspect
import math
import numbers
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpunb.client.display import frontend
from tpunb.client.display.live import LiveOutput
from tpunb.client.refs import Held, fetch
from tpunb.client.runs import attending, catalog, describing, misplaced, store
from tpunb.client.runs.live_dashboard import LiveDashboard
from tpunb.client.runs.run import Run
from tpunb.client.session.follow import Ending
from tpunb.client.session.session import Session
from tpunb.client.session.widgets import has_page
from tpunb.client.sync import syncing
from tpunb.guard.votes import Strictness
from tpunb.model.errors import RemoteError, TpunbError
from tpunb.model.generations import SliceType
from tpunb.ops.train import Recorded
from tpunb.process import hooks
from tpunb.protocol.requests import Outcome
from tpunb.protocol.runs import DatasetSource, SourceKind, StartRun
from tpunb.run_log.entries import FORMAT, VERSION, Header
from tpunb.scripts.script import Script
from tpunb.transport.messages import Call
from tpunb.transport.serialization import Parcel, pack, wrap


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
    """Says how the hosts are to make each dataset.

    `dataset_config` is Ray's DataConfig, or what its `datasets_to_split` takes: "all", or a list of names.
    """
    datasets = datasets or {}
    to_split = "all" if dataset_config is None else dataset_config
    if isinstance(to_split, getattr(sys.modules.get("ray.train"), "DataConfig", ())):
        to_split = _datasets_to_split(to_split)
    to_split = list(datasets) if to_split == "all" else to_split
    if not isinstance(to_split, list | tuple | set) or not set(to_split) <= set(datasets):
        raise TpunbError(f"dataset_config must list the datasets to split, among {list(datasets)}, not {to_split!r}.")
    return {name: DatasetSource(*_source(name, data), name in to_split) for name, data in datasets.items()}


@hooks.RAY_DATA_CONFIG.needed
def _datasets_to_split(config: Any) -> Any:
    return config._datasets_to_split


def _source(name: str, data: Any) -> tuple[SourceKind, Any]:
    if isinstance(data, str):
        return SourceKind.VARIABLE, data
    if callable(data):
        return SourceKind.FUNCTION, pack(data, f"the dataset {name!r}").copy()
    if "ray.data" not in sys.modules or not isinstance(data, sys.modules["ray.data"].Dataset):
        raise TpunbError(
            f"The dataset {name!r} is a {type(data).__name__}. Give a ray.data.Dataset or a function that makes "
            "one; for other data, use tpunb.shard_batches."
        )
    if data.has_serializable_lineage():
        return SourceKind.LINEAGE, data.serialize_lineage()
    # Its rows are in this notebook's Ray, which need not be the slice's.
    return SourceKind.BLOCKS, pack(list(data.iter_batches(batch_size=None, batch_format="pyarrow")), name).copy()


def create_run(
    run_id: str,
    name: str | None,
    kind: SliceType,
    simulated: bool,
    tokens_per_step: float | None,
    flops_per_step: float | None,
    slices: int = 1,
    ranks: int | None = None,
    job: object = None,
    connect: str | None = None,
    asks_for_help: bool = False,
) -> tuple[Path, Header]:
    """Makes the file of a new run. `job` or `connect` says where to find one that outlives this process."""
    rates = {"tokens_per_step": tokens_per_step, "flops_per_step": flops_per_step}
    for key, value in rates.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise TpunbError(f"{key} must be a positive number, not {value!r}.")
    header = {"format": FORMAT, "version": VERSION, "id": run_id, "name": "run" if name is None else name}
    header |= {
        "time": time.time(),
        "slice": f"{slices} × {kind.name}" if slices > 1 else kind.name,
        "simulated": simulated,
    }
    header |= {"ranks": ranks or kind.hosts, "hosts": slices * kind.hosts}
    header |= {"peak_flops": slices * kind.chips * kind.generation.bf16_flops} | ({"job": job} if job else {})
    header |= {"connect": connect} if connect else {}
    header |= {"help": True} if asks_for_help else {}
    return store.create(header | {key: value and float(value) for key, value in rates.items()})


def _way_back(connect_line: str) -> str | None:
    """The line that comes back to a named connection. That needs no --env or --pip, whose values may be secret."""
    words = shlex.split(connect_line)
    flags = {n for n, word in enumerate(words) if word in ("--env", "--pip")}
    kept = [word for n, word in enumerate(words) if not flags & {n, n - 1}]
    return shlex.join(kept) if "--name" in kept else None


def begin(session: Session, path: Path, header: Header, start: Call[None]) -> Run:
    """Makes the call that starts a run, and follows the run from then on."""
    try:
        session.remote.call(start)
    except TpunbError:
        path.unlink()
        raise
    return catalog.follow(session, path, header)


def attend(session: Session, run: Run, background: bool, output: LiveOutput | None) -> Ending:
    """Shows a run until it ends. For one in the background, it returns at once."""
    follower = run._follower
    if not background:
        board = LiveDashboard(follower, with_output=output is None)
        return attending.show_until_end(session.remote, follower.id, board, output)
    follower.is_unattended = True
    frontend.write("stdout", f"Started in the background as {run.name}. %tpu_watch shows it, and %tpu_stop ends it.\n")
    follower.catch_up()  # in case it has ended before anyone listened for its news
    if (board := LiveDashboard(follower, with_output=True)).has_page:
        board.leave_running()
    return Ending(Outcome(), interrupted=False)


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """What `Slice.train` and `Slice.run_script` have in common."""

    name: str | None
    background: bool
    retries: int
    strictness: Strictness
    tokens_per_step: float | None
    flops_per_step: float | None
    fresh: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.retries, int) or self.retries < 0:
            raise TpunbError(f"retries must be a whole number from 0 up, not {self.retries!r}.")


def _own_flags(op: Recorded, options: RunOptions) -> dict[str, Any]:
    """tpunb's flags, by their keywords."""
    return {
        "name": options.name,
        "background": options.background,
        "retries": options.retries,
        "fresh": options.fresh,
        "dataset": [
            f"{name}={it.value}" if it.kind is SourceKind.VARIABLE else name for name, it in op.sources.items()
        ],
        "whole": [name for name, source in op.sources.items() if not source.split],
        "tokens_per_step": options.tokens_per_step,
        "flops_per_step": options.flops_per_step,
        "tensorboard": op.copies.tensorboard,
        "wandb": op.copies.wandb,
        "track": [path.text for path in op.tracked],
        "stop_on_nan": op.stops_on_nan,
        "no_guard": options.strictness is Strictness.OFF,
        "trust_replicas": options.strictness is Strictness.TRUST_REPLICAS,
    }


def start(session: Session, op: Recorded, options: RunOptions, program: describing.Program) -> Run:
    """Starts a run on the connection's own workers. Unless it is in the background, this waits for it."""
    asks_for_help = isinstance(program, Script) and program.asks_for_help
    options = dataclasses.replace(options, background=False) if asks_for_help else options
    session.settle()
    session.prepare_for(op)
    info, rates = session.info, (options.tokens_per_step, options.flops_per_step)
    sizes, connect = (info.slice_count, len(info.hosts)), _way_back(session.connect_line)
    own = _own_flags(op, options)
    first_lines = describing.first_lines(program, own, syncing.watcher_of(session).files())
    name = program.run_name if options.name is None and isinstance(program, Script) else options.name
    path, header = create_run(
        op.run_id, name, info.type, info.simulated, *rates, *sizes, connect=connect, asks_for_help=asks_for_help
    )
    op = dataclasses.replace(op, copies=op.copies.for_run(header), may_be_retried=options.retries > 0)
    # It goes inside its request whatever its size, as a retry sends it again.
    request = op.in_envelope(op.run_id, session.remote.session_id, wrap(op).copy(), strictness=options.strictness)
    request.background, request.is_attended = options.background, frontend.can_ask()
    request.has_page = has_page()
    run = begin(session, path, header, StartRun(request, header, options.retries, first_lines))
    if op.has_result:
        result = Held(session, op.run_id, f"the result of {run.name}", None)
        run._get_result = lambda: fetch(result)
    try:
        session.raise_if_failed(attend(session, run, options.background, session.output(None)))
    except RemoteError as error:
        if isinstance(program, Script):
            own_flags = list(map(describing.as_flag, own))
            error.args = (misplaced.with_hint(str(error), run._load(), program.target, program.args, own_flags),)
        raise
    return run
