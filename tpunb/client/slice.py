"""The Python interface to a connected slice."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from tpunb.client.collectives import Communicating
from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.inspection import Seeing
from tpunb.client.runs import starting
from tpunb.client.runs.run import Run
from tpunb.client.session import transfer
from tpunb.client.session.logs import read_logs
from tpunb.client.session.session import Hosts, Session
from tpunb.client.sync import watcher
from tpunb.model.errors import TpunbError
from tpunb.model.hosts import SliceInfo
from tpunb.protocol.setup_cells import SetupCell
from tpunb.views.logs import LogsView
from tpunb.views.stacks import StacksView
from tpunb.views.status import ConnectionView, StatusView


class Slice(Seeing, Communicating):
    """A connected slice, from `tpunb.connect()`. Leaving a `with` block disconnects it.

    `hosts` is a selection such as "0,2-3", a number or a list of numbers; None is all. `ranks` selects processes
    in the same way, and differs only under `per_chip`.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last_setup: tuple[str | None, int] = None, 0

    @property
    def info(self) -> SliceInfo:
        """Its `.name`, `.type`, `.hosts` and `.devices`, and whether it is `.simulated`."""
        return self._session.info

    @property
    def closed(self) -> bool:
        return self._session.closed

    def __enter__(self) -> Slice:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.disconnect()

    def __repr__(self) -> str:
        return f"<tpunb.Slice {self.info.name}: {self.info.title}{', closed' if self.closed else ''}>"

    def run(
        self, code: str, hosts: Hosts = None, *, ranks: Hosts = None, setup: bool = False, guard: bool = True
    ) -> None:
        """Runs a cell on the hosts and shows its output. A `setup` cell is replayed by `restart`."""
        if not isinstance(code, str):
            raise TpunbError(f"run takes code as text, not a {type(code).__name__}. For a function, use call.")
        chosen = self._session.ranks(hosts, ranks)
        self._show_arrays(self._session.request("cell", chosen, guard, code=code))
        if setup:
            cell_id, run_id = frontend.cell_run()
            part = self._last_setup[1] + 1 if cell_id and run_id == self._last_setup[0] else 0
            self._last_setup = run_id, part
            self._session.remote.call("remember", SetupCell(code, cell_id, chosen, guard, part))

    def eval(
        self,
        expr: str,
        hosts: Hosts = None,
        *,
        ranks: Hosts = None,
        guard: bool = True,
        max_bytes: str | int = transfer.MAX_BYTES,
    ) -> list[Any]:
        """Each rank's value of an expression, with device arrays as NumPy arrays."""
        return transfer.evaluate(self._session, expr, self._session.ranks(hosts, ranks), guard, max_bytes)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Each rank's result of `function(*args, **kwargs)`."""
        return transfer.call(self._session, function, args, kwargs)

    def push(self, values: Mapping[str, Any], hosts: Hosts = None, *, ranks: Hosts = None) -> None:
        """Copies values to the hosts, as variables."""
        transfer.push(self._session, values, self._session.ranks(hosts, ranks))

    def pull(
        self, expr: str, host: int | None = None, *, rank: int | None = None, max_bytes: str | int = transfer.MAX_BYTES
    ) -> Any:
        """An expression's value on host 0, or another. Arrays that span hosts come back whole, as NumPy arrays."""
        return transfer.pull(self._session, expr, self._rank_of(host, rank), max_bytes)

    def sync(self, *paths: str | os.PathLike[str], max_bytes: str | int = watcher.MAX_BYTES, off: bool = False) -> None:
        """Ships the modules in `paths`, or in this directory, and then their changes before each request."""
        if off:
            self._session.before_request = None
        else:
            watcher.start(self._session, paths or (".",), max_bytes)

    def train(
        self,
        fn: Callable[..., Any] | str,
        config: Any = None,
        datasets: Mapping[str, Any] | None = None,
        *,
        dataset_config: Any = None,
        name: str | None = None,
        background: bool = False,
        retries: int = 0,
        guard: bool = True,
        tokens_per_step: float | None = None,
        flops_per_step: float | None = None,
    ) -> Run:
        """Runs a training loop with a live dashboard: a function of no argument or of `config`, or a cell's code.

        Each of `datasets` is a Ray dataset, a function that makes one on the cluster, or the name of a variable
        on host 0. All are split across the hosts, unless `dataset_config` lists only some.
        """
        body = {"code": fn} if isinstance(fn, str) else {"function": starting.pack_loop(fn, config)}
        sources = starting.dataset_sources(datasets, dataset_config)
        return starting.train(
            self._session, body, sources, name, background, retries, guard, tokens_per_step, flops_per_step
        )

    def _rank_of(self, host: int | None, rank: int | None) -> int:
        ranks = (
            self._session.ranks([host or 0])
            if rank is None
            else self._session.ranks(None if host is None else [host], [rank])
        )
        assert ranks
        return ranks[0]

    def status(self, watch: bool = False) -> StatusView | None:
        """The hosts' state and load, also while work is running. `watch` redraws it until interrupted."""
        self._session.refresh()
        if not watch:
            return StatusView(self.info, *self._session.remote.call("status"))
        draw = frontend.Slot().draw if frontend.can_redraw() else frontend.show
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                draw(StatusView(self.info, *self._session.remote.call("status")).bundle())
                time.sleep(1)
        return None

    def stacks(self) -> StacksView:
        """Where each host is, even one that holds the GIL."""
        return StacksView(self.info, self._session.remote.call("stacks"))

    def logs(
        self, hosts: Hosts = None, *, ranks: Hosts = None, tail: int | None = None, grep: str | None = None
    ) -> LogsView:
        """Maps each host to all that it has printed; or to the last `tail` lines that contain `grep`."""
        chosen = self._session.ranks(hosts, ranks) or range(len(self.info.hosts))
        return LogsView(self.info, {rank: read_logs(self._session, rank, tail, grep) for rank in chosen})

    def debug(self, host: int | None = None, *, rank: int | None = None) -> None:
        """Opens pdb on a host's last exception; by default, on the first host that raised."""
        rank = self._session.last_raised if (host, rank) == (None, None) else self._rank_of(host, rank)
        command = None
        while True:
            text, finished = self._session.request("debug", (rank,), command=command)[rank]
            frontend.write("stdout", text)
            if finished:
                return
            try:
                command = input(f"(pdb, {self.info.rank_noun} {rank}) ")
            except (EOFError, KeyboardInterrupt, NotImplementedError):  # the last: a front end without input
                command = "quit"

    def restart(self, replay: bool = False) -> None:
        """Starts fresh processes, whatever state the old ones are in. `replay` reruns the setup cells."""
        progress = Progress(f"Restarting {self.info.title}")
        self._session.start(None, progress)
        progress.finish(ConnectionView(self.info, f"Restarted in {time.monotonic() - progress.started:.1f} s"))
        for cell in self._session.remote.call("info")[1] if replay else ():
            self._session.request("cell", cell.ranks, cell.guard, code=cell.code)

    def disconnect(self, release: bool = False) -> None:
        """Lets go of the slice. A named connection stays up, with its variables, unless released."""
        self._session.close(release or self.info.connection is None)

    def _complete(self, code: str, cursor: int) -> tuple[int, list[str]]:
        # A host's first completion imports modules, which can take seconds when its cores are busy.
        return self._session.remote.call("ask", 0, 5, "ask", "complete", code, cursor, patience=6)
