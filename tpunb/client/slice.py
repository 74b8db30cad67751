"""The Python interface to a connected slice."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, overload

from tpunb.client import inspection, protection, refs
from tpunb.client.display import frontend
from tpunb.client.fetching.fetch import fetch
from tpunb.client.logs import read_internal, read_output
from tpunb.client.programs import collectives, plans, profiles
from tpunb.client.refs import Ref
from tpunb.client.runs import catalog, paused_cells, renewal, starting
from tpunb.client.runs.run import Run
from tpunb.client.session.session import Session
from tpunb.client.sync import scripts, syncing
from tpunb.client.values import (
    MAX_BYTES,
    call_function,
    check_expression,
    check_name,
    evaluate,
    pull_value,
    push_values,
)
from tpunb.guard.votes import Strictness
from tpunb.model.errors import DivergenceError, TpunbError
from tpunb.model.hosts import Hosts, SliceInfo
from tpunb.ops.arrays.layouts import DescribeMesh
from tpunb.ops.arrays.per_shard import RunPerShard
from tpunb.ops.cells import Complete, Completions, Debug, DescribeName, RunCell, RunSetupCell
from tpunb.ops.handles import HoldValue
from tpunb.ops.programs.calls import ListCollectives
from tpunb.ops.train import RunScript, Train
from tpunb.process.patches import failed_hooks
from tpunb.protocol import notebook
from tpunb.protocol.pausing import FindPaused
from tpunb.protocol.requests import new_id
from tpunb.protocol.setup_cells import SetupCell
from tpunb.run_log.copies import Copies
from tpunb.training.tracking.paths import parse_all
from tpunb.views.arrays.inspection import InspectionView
from tpunb.views.arrays.memory import MemoryView
from tpunb.views.arrays.mesh import MeshView
from tpunb.views.arrays.sharding import ShardingView
from tpunb.views.arrays.tree_inspection import TreeInspectionView
from tpunb.views.arrays.tree_sharding import TreeShardingView
from tpunb.views.copies import CopiesView
from tpunb.views.logs import InternalLogsView, LogsView
from tpunb.views.profiles.profile import ProfileView
from tpunb.views.programs.bench import BenchView
from tpunb.views.programs.collective import CollectiveView
from tpunb.views.programs.comms import CommsView
from tpunb.views.programs.plan import PlanView
from tpunb.views.programs.plans import ComparisonView, SearchView
from tpunb.views.stacks import StacksView
from tpunb.views.status import StatusView


class Slice:
    """A connected slice. You get one from `tpunb.connect` or `tpunb.current`. Leaving a `with` block disconnects it.

    A method that takes an expression evaluates it once on every host, among the variables of `%%tpu` cells. Any method
    that reaches the hosts can raise `HostLostError` if a host is lost, and `ConnectError` if the connection is lost.

    Example:
        with tpunb.connect() as tpu:
            tpu.run("import jax.numpy as jnp; x = jnp.arange(4)")
            x = tpu.pull("x")
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        # One notebook cell may call `run(setup=True)` several times. This is the id of the notebook cell's latest
        # execution, and the number of its latest such call.
        self._last_setup: tuple[str | None, int] = None, 0

    @property
    def info(self) -> SliceInfo:
        """The description of the slice: its name, its type, its hosts and its devices."""
        return self._session.info

    @property
    def closed(self) -> bool:
        """Whether this object has been disconnected."""
        return self._session.closed

    def __enter__(self) -> Slice:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.disconnect()

    def __repr__(self) -> str:
        return f"<tpunb.Slice {self.info.name}: {self.info.title}{', closed' if self.closed else ''}>"

    # Running code and moving values.

    def run(
        self,
        code: str,
        hosts: Hosts = None,
        *,
        ranks: Hosts = None,
        setup: bool = False,
        guard: bool = True,
        trust_replicas: bool = False,
    ) -> None:
        """Runs a cell on the hosts, and shows its output. Its variables stay there.

        Args:
            code: The cell. It may use IPython's syntax, such as `!ls` and `%time`.
            hosts: The hosts to run it on: a number, a list of numbers, or text such as `"0,2-3"`. None means all.
            ranks: The processes to run it on, in the same form. They differ from the hosts only under `per_chip`.
            setup: Whether to remember the cell, so that `restart(replay=True)` and a run's retry run it again.
            guard: Whether the hosts must agree before they launch a program.
            trust_replicas: Whether values that JAX takes to be equal on all hosts may differ. If they do, there is one
                warning and no error.

        Raises:
            RemoteError: The code raised an exception on some host.
            DivergenceError: The hosts were about to launch different programs, or to give one different arguments.

        Example:
            tpu.run("print(jax.local_devices())", hosts="0-1")
        """
        if not isinstance(code, str):
            raise TpunbError(f"run takes code as text, not a {type(code).__name__}. For a function, use call.")
        chosen, strictness = self._session.ranks(hosts, ranks), Strictness.of(guard, trust_replicas)
        code, number = frontend.place_in_cell(code)
        op = (RunSetupCell if setup else RunCell)(code, number)
        inspection.show_previews(self._session, self._session.run(op, chosen, strictness))
        if setup:
            cell_id, run_id = frontend.cell_run()
            last_run_id, last_part = self._last_setup
            part = last_part + 1 if cell_id and run_id == last_run_id else 0
            self._last_setup = run_id, part
            cell = SetupCell(code, cell_id, chosen, strictness, part, number)
            self._session.remote.call(notebook.RememberSetupCell(cell))

    def eval(
        self,
        expr: str,
        hosts: Hosts = None,
        *,
        ranks: Hosts = None,
        guard: bool = True,
        trust_replicas: bool = False,
        max_bytes: str | int = MAX_BYTES,
    ) -> list[Any]:
        """Evaluates an expression on the hosts, and fetches the value from each of them.

        Args:
            expr: The expression.
            hosts: The hosts to evaluate it on, as for `run`.
            ranks: The processes to evaluate it on, as for `run`.
            guard: Whether the hosts must agree before they launch a program.
            trust_replicas: Whether values that JAX takes to be equal on all hosts may differ. If they do, there is one
                warning and no error.
            max_bytes: The size above which a value is refused, in bytes or as text such as `"8GiB"`.

        Returns:
            Each rank's value, in the order of the ranks, with NumPy arrays in the place of device arrays.

        Raises:
            RemoteError: The expression raised an exception, or its value is too large or can't be sent.

        Example:
            tpu.eval("jax.process_index()")  # [0, 1, 2, 3]
        """
        strictness = Strictness.of(guard, trust_replicas)
        return evaluate(self._session, expr, self._session.ranks(hosts, ranks), strictness, max_bytes)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a function of the notebook on every host.

        Args:
            function: The function. It can use the hosts' variables too.
            *args: Its arguments. A handle arrives as the value that it stands for.
            **kwargs: Its keyword arguments.

        Returns:
            Each rank's result, in the order of the ranks, with NumPy arrays in the place of device arrays.

        Raises:
            RemoteError: The function raised an exception.
            TpunbError: The function or an argument can't be sent.

        Example:
            tpu.call(os.listdir, "/data")
        """
        return call_function(self._session, function, args, kwargs)

    def push(self, values: Mapping[str, Any], hosts: Hosts = None, *, ranks: Hosts = None) -> None:
        """Copies values to the hosts, where they become variables.

        Args:
            values: The values, by the names that they get.
            hosts: The hosts to copy them to, as for `run`.
            ranks: The processes to copy them to, as for `run`.

        Raises:
            TpunbError: A name is not a variable's, or a value can't be sent.

        Example:
            tpu.push({"learning_rate": 3e-4})
        """
        push_values(self._session, values, self._session.ranks(hosts, ranks))

    def pull(
        self, expr: str, host: int | None = None, *, rank: int | None = None, max_bytes: str | int = MAX_BYTES
    ) -> Any:
        """Fetches the value of an expression from one host. Arrays that span hosts come back whole.

        Args:
            expr: The expression.
            host: The host whose value to take. None means host 0.
            rank: The process whose value to take, under `per_chip`.
            max_bytes: The size above which the value is refused, in bytes or as text such as `"8GiB"`.

        Returns:
            The value, with NumPy arrays in the place of device arrays.

        Raises:
            RemoteError: The expression raised an exception, or its value is too large or can't be sent.

        Example:
            weights = tpu.pull("state.params")
        """
        return pull_value(self._session, expr, self._rank_of(host, rank), max_bytes)

    def sync(self, *paths: str | os.PathLike[str], max_bytes: str | int | None = None, off: bool = False) -> None:
        """Ships local modules and small files to the hosts, in addition to those that are synced already.

        From then on, edits are sent and reloaded before any code runs there. During a run, they wait for its end.

        Args:
            *paths: The directories or files. With none, it is the current directory.
            max_bytes: The total size above which it refuses, in bytes or as text such as `"50MiB"`. With None the
                limit stays as it is, which at first is 20 MiB.
            off: Whether to stop sending edits instead. The hosts keep what they have.

        Raises:
            TpunbError: A path doesn't exist, or the files are too large.

        Example:
            tpu.sync("src")
        """
        if off:
            syncing.watcher_of(self._session).turn_off()
        else:
            syncing.sync(self._session, paths or (".",), max_bytes)

    def fetch(
        self,
        path: str | os.PathLike[str],
        dest: str | os.PathLike[str] | None = None,
        hosts: Hosts = None,
        *,
        overwrite: bool = False,
    ) -> list[Path]:
        """Copies a file or a folder from the hosts to this machine. It works also while code is running there.

        If a file differs between hosts, each version is kept, under a name such as `log.host-1.txt`.

        Args:
            path: A file, a folder or a pattern such as `logs/*.csv`. A relative path begins at the hosts' working
                directory.
            dest: Where to put the file, the folder's contents or the pattern's matches. With None they keep their
                names, in the current directory.
            hosts: The hosts to copy from, as for `run`.
            overwrite: Whether a local file with other contents may be replaced. A fetched file that has only grown
                on the hosts is updated without it.

        Returns:
            The local path of each file.

        Raises:
            TpunbError: No host has `path`, or a local file is in the way. Nothing is written then.

        Example:
            tpu.fetch("logs", "results/logs")
        """
        return fetch(self._session, os.fspath(path), dest, hosts, overwrite)

    def ref(self, expr: str) -> Ref:
        """Makes a handle to an array or a pytree, which stays on the hosts.

        Args:
            expr: An expression whose value holds device arrays.

        Returns:
            The handle.

        Raises:
            RemoteError: The expression raised an exception, or its value holds no device array.

        Example:
            tpu.ref("w")[:4, :4]
        """
        return refs.hold(self._session, HoldValue(new_id(), check_expression(expr)), expr, None)

    def per_shard(self, code: str, inputs: Iterable[str], outputs: Iterable[str] = ()) -> None:
        """Runs code on the hosts once for each shard of some arrays, with the shards as NumPy arrays.

        Args:
            code: The code.
            inputs: The names of the arrays. Within the code, each name means one device's shard.
            outputs: The names that the code assigns and that are to become global arrays, sharded as the first input
                is.

        Raises:
            RemoteError: The code raised an exception, or the shards of an output differ in shape or type.

        Example:
            tpu.per_shard("y = np.sort(x, axis=1)", inputs=["x"], outputs=["y"])
        """
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        outputs = [outputs] if isinstance(outputs, str) else list(outputs)
        if not inputs:
            raise TpunbError("No inputs were named. Name at least one array, whose shards the code runs on.")
        for name in (*inputs, *outputs):
            check_name(name)
        code, number = frontend.place_in_cell(code)
        self._session.run(RunPerShard(code, inputs, outputs, number))

    # Looking at arrays and programs.

    def mesh(self, expr: str | None = None) -> MeshView:
        """Draws the slice's chips, hosts and links, and how the axes of a mesh lie on them.

        Args:
            expr: An expression for a mesh, a sharding or an array. With None, only the slice is drawn.

        Returns:
            The view.

        Raises:
            RemoteError: The expression raised an exception, or its value has no mesh.

        Example:
            tpu.mesh("mesh")
        """
        return MeshView(self.info, self._session.run(DescribeMesh(check_expression(expr)))[0] if expr else None)

    def sharding(self, expr: str) -> ShardingView | TreeShardingView:
        """Shows which device holds which part of an array, or of each array in a pytree. It reads no data.

        Args:
            expr: An expression for an array or a pytree. The arrays may be abstract.

        Returns:
            The view of one array, or that of a pytree.

        Raises:
            RemoteError: The expression raised an exception, or its value holds no device array.

        Example:
            tpu.sharding("state.params")
        """
        return inspection.sharding(self._session, expr)

    def inspect(self, expr: str) -> InspectionView | TreeInspectionView:
        """Shows the values in an array or a pytree: statistics, NaNs, and replicas that disagree.

        The hosts compute them.

        Args:
            expr: An expression for an array or a pytree.

        Returns:
            The view of one array, or that of a pytree.

        Raises:
            RemoteError: The expression raised an exception, or none of its arrays has values.

        Example:
            tpu.inspect("grads").problems()
        """
        return inspection.inspect(self._session, expr)

    def memory(self, expr: str | None = None) -> MemoryView:
        """Shows each device's memory, and the variables that hold it, down to their leaves.

        Args:
            expr: An expression for an array or a pytree, to show only what that holds. With None, all variables are
                shown.

        Returns:
            The view.

        Raises:
            RemoteError: The expression raised an exception, or its value holds no array.

        Example:
            tpu.memory().variables
        """
        return inspection.memory(self._session, expr)

    def collective(
        self,
        op: str,
        expr: str,
        axis: str | Iterable[str] | None = None,
        *,
        out: str | None = None,
        dim: int | None = None,
        shift: int = 1,
        bench: bool = False,
    ) -> CollectiveView | BenchView:
        """Runs one collective on an array, and draws what each device held before and after.

        Args:
            op: One of `psum`, `pmean`, `pmax`, `pmin`, `all_gather`, `reduce_scatter`, `all_to_all` and `ppermute`.
            expr: An expression for an array on a mesh.
            axis: The mesh axes to run it over, as a list or separated by commas. With `bench`, None means each axis.
            out: A name under which the hosts keep the result.
            dim: The dimension that is joined or split. With None it is chosen from the array's sharding.
            shift: How many places `ppermute` moves each block.
            bench: Whether to time the collective at many sizes instead.

        Returns:
            The view of the collective; or, with `bench`, that of its timings.

        Raises:
            TpunbError: There is no such collective, axis or dimension, or the backend is not JAX.

        Example:
            tpu.collective("psum", "x", axis="data")
        """
        return collectives.collective(self._session, op, expr, axis, out, dim, shift, bench)

    def comms(self, call: str) -> CommsView:
        """Lists the collectives that the compiler puts into a call. The call is compiled, and not run.

        Args:
            call: The call, as code.

        Returns:
            The view.

        Raises:
            RemoteError: `call` is not a call, or it can't be compiled.

        Example:
            tpu.comms("train_step(state, batch)")
        """
        call = check_expression(call)
        traffic = self._session.run(ListCollectives(call))[0]
        assert traffic
        return CommsView(self.info, call, traffic)

    def profile(self, code: str | None = None, steps: int = 3, save: profiles.Directory | None = None) -> ProfileView:
        """Shows where the time goes, in a cell or in the next steps of the run that is going.

        Args:
            code: The cell, which is run on all hosts. With None, the run is profiled, and goes on.
            steps: How many of the run's steps to profile. Steps that compile don't count.
            save: A directory on the notebook's machine for the raw traces, which xprof and TensorBoard open, and for
                one timeline of all hosts, which Perfetto opens.

        Returns:
            The view.

        Raises:
            TpunbError: There is no code and no run is going, or `save` can't be written to.
            RemoteError: The code raised an exception on some host.

        Example:
            tpu.profile("for _ in range(5): state = train_step(state, next(batches))")
        """
        return profiles.take_profile(self._session, code, steps, save)

    def plan(
        self, type: plans.Types, call: str, mesh: plans.MeshShape = None, *, tokens_per_step: float | None = None
    ) -> PlanView | ComparisonView | SearchView:
        """Compiles a call for another slice, to see whether it fits there. Its arguments keep their partition specs.

        Args:
            type: A slice type such as `"v5p-128"`, or several to compare, as a list or separated by commas.
            call: The call, as code.
            mesh: The sizes of the other slice's mesh, such as `"data=-1,model=4"`, where -1 takes the devices that are
                left. With several sizes of -1, every way to share them is tried. With None, the first axis of the
                present mesh grows or shrinks.
            tokens_per_step: The tokens in one step, to show tokens per second and MFU.

        Returns:
            The plan; or, for several types, a comparison of their plans; or, for a search, the plans in their ranks.

        Raises:
            TpunbError: The mesh doesn't fit the slice, or the function is tied to the live mesh.

        Example:
            tpu.plan("v6e-64,v5p-128", "train_step(state, batch)")
        """
        return plans.plan_call(self._session, type, call, mesh, tokens_per_step)

    # Training.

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
        trust_replicas: bool = False,
        tokens_per_step: float | None = None,
        flops_per_step: float | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        wandb: str | None = None,
        stop_on_nan: bool = False,
        track: Iterable[str] = (),
    ) -> Run:
        """Runs a training loop on the hosts, with a live dashboard, and stores its metrics.

        Args:
            fn: The loop: a function of no argument or of `config`, or the code of a cell.
            config: The value to call `fn` with.
            datasets: Datasets by name, for `tpunb.dataset`. Each is a Ray dataset, a function that makes one on the
                cluster, or the name of a variable on host 0.
            dataset_config: The names of the datasets to split among the hosts, or Ray's `DataConfig`. With None, all
                are split.
            name: The name to store the run under. With None it is `run`. A name that is taken gets a number.
            background: Whether to return at once. Other cells then run between two steps of the loop.
            retries: How many times to restart the slice and run the loop again after a host is lost.
            guard: Whether the hosts must agree before they launch a program.
            trust_replicas: Whether values that JAX takes to be equal on all hosts may differ. If they do, there is one
                warning and no error.
            tokens_per_step: The tokens in one step, with which the dashboard shows throughput.
            flops_per_step: The floating-point operations in one step, with which the dashboard shows utilisation.
            tensorboard: A directory on host 0, or a `gs://` path, to which host 0's metrics are copied for TensorBoard.
            wandb: The Weights & Biases project to which host 0's metrics are copied.
            stop_on_nan: Whether to pause at the first metric that is not finite. Each report then waits for its values.
            track: Scalar variables to record at every step, such as `loss`, `metrics['loss']` or `state.step`.

        Returns:
            The run.

        Raises:
            RemoteError: The loop raised an exception.
            TpunbError: Another run is still going.

        Example:
            run = tpu.train(loop, {"steps": 1000}, name="baseline", retries=2)
        """
        loop, number = frontend.place_in_cell(fn) if isinstance(fn, str) else (starting.pack_loop(fn, config), None)
        sources = starting.dataset_sources(datasets, dataset_config)
        strictness = Strictness.of(guard, trust_replicas)
        options = starting.RunOptions(name, background, retries, strictness, tokens_per_step, flops_per_step)
        op = Train(
            new_id(),
            Copies.of(tensorboard, wandb),
            sources,
            loop,
            number,
            stops_on_nan=stop_on_nan,
            tracked=parse_all(track),
        )
        return starting.start(self._session, op, options, fn if isinstance(fn, str) else (fn, config))

    def run_script(
        self,
        script: str | os.PathLike[str],
        args: Iterable[object] = (),
        module: bool = False,
        *,
        fresh: bool = False,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: Any = None,
        name: str | None = None,
        background: bool = False,
        retries: int = 0,
        guard: bool = True,
        trust_replicas: bool = False,
        tokens_per_step: float | None = None,
        flops_per_step: float | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        wandb: str | None = None,
        stop_on_nan: bool = False,
        track: Iterable[str] = (),
    ) -> Run:
        """Runs an unchanged script on every host, as `python` would, with a live dashboard.

        A script of this machine is synced, with its neighbours. Its globals become variables of cells when it ends.

        Args:
            script: The path of the script, on this machine or else on the hosts. With `module`, the module's name.
            args: Its command line, one word each.
            module: Whether to run it as `python -m` does.
            fresh: Whether to start it in new workers even if that drops the cells' variables. Without this, a script
                that follows another gets new workers only if the cells lose nothing.
            datasets: Datasets for `tpunb.dataset`, as for `train`.
            dataset_config: Which of them to split, as for `train`.
            name: The name to store the run under. With None it is the script's.
            background: Whether to return at once. Other cells then run between two steps.
            retries: How many times to restart the slice and run the script again after a host is lost.
            guard: Whether the hosts must agree before they launch a program.
            trust_replicas: Whether values that JAX takes to be equal on all hosts may differ, as for `train`.
            tokens_per_step: The tokens in one step, with which the dashboard shows throughput.
            flops_per_step: The floating-point operations in one step, with which the dashboard shows utilisation.
            tensorboard: A directory on host 0, or a `gs://` path, to which host 0's metrics are copied for TensorBoard.
            wandb: The Weights & Biases project to which host 0's metrics are copied.
            stop_on_nan: Whether to pause at the first metric that is not finite. Each report then waits for its values.
            track: Scalar variables to record at every step, such as `loss`, `metrics['loss']` or `state.step`.

        Returns:
            The run.

        Raises:
            RemoteError: The script raised an exception, exited with a status other than 0, or was not found.
            TpunbError: Another run is still going.

        Example:
            run = tpu.run_script("train.py", ["--steps", 100], background=True)
        """
        strictness = Strictness.of(guard, trust_replicas)
        options = starting.RunOptions(
            name or None, background, retries, strictness, tokens_per_step, flops_per_step, fresh
        )
        copies, sources = Copies.of(tensorboard, wandb), starting.dataset_sources(datasets, dataset_config)
        prepared = scripts.prepare(self._session, script, args, module, self._session.connect_line)
        op = RunScript(new_id(), copies, sources, prepared, stops_on_nan=stop_on_nan, tracked=parse_all(track))
        renewal.renew_workers(self._session, prepared, fresh)
        return starting.start(self._session, op, options, prepared)

    def resume(self, stop: bool = False) -> None:
        """Lets the cell or the run that is paused go on, and waits for it unless it is in the background.

        Args:
            stop: Whether to end it instead.

        Raises:
            TpunbError: Nothing is paused.
            RemoteError: The code then raised an exception.

        Example:
            tpu.resume()
        """
        paused = self._session.remote.call(FindPaused())
        if paused is None:
            raise TpunbError("Nothing is paused. %tpu_pause pauses a run in the background, and breakpoint() any code.")
        if paused.is_run:
            (Run.stop if stop else Run.resume)(catalog.find(None, running=True))
        else:
            (paused_cells.stop if stop else paused_cells.resume)(self._session, paused)

    # Looking after the hosts.

    def status(self, watch: bool = False) -> StatusView | None:
        """Shows each host's state and load. It answers also while work is running.

        Args:
            watch: Whether to keep redrawing the view until you interrupt.

        Returns:
            The view; or, with `watch`, None.

        Example:
            tpu.status().hosts[0].state
        """

        def read() -> StatusView:
            self._session.refresh()
            status = self._session.remote.call(notebook.ReadStatus())
            elsewhere = {"the controller": status.failed_hooks, "this kernel": failed_hooks()}
            return StatusView(self.info, status.hosts, status.running, elsewhere)

        if not watch:
            return read()
        draw = frontend.Slot().draw if frontend.can_redraw() else frontend.show
        with contextlib.suppress(KeyboardInterrupt):  # which is how watching ends
            while True:
                draw(read().bundle())
                time.sleep(1)
        return None

    def stacks(self) -> StacksView:
        """Shows where in the code each host is, even one that is stuck in native code.

        Returns:
            The view.

        Example:
            tpu.stacks()
        """
        return StacksView(self.info, self._session.remote.call(notebook.ReadStacks()))

    @overload
    def logs(
        self,
        hosts: Hosts = None,
        *,
        ranks: Hosts = None,
        tail: int | None = None,
        grep: str | None = None,
        internal: Literal[False] = False,
    ) -> LogsView: ...

    @overload
    def logs(
        self,
        hosts: Hosts = None,
        *,
        ranks: Hosts = None,
        tail: int | None = None,
        grep: str | None = None,
        internal: bool,
    ) -> LogsView | InternalLogsView: ...

    def logs(
        self,
        hosts: Hosts = None,
        *,
        ranks: Hosts = None,
        tail: int | None = None,
        grep: str | None = None,
        internal: bool = False,
    ) -> LogsView | InternalLogsView:
        """Fetches what the hosts have printed, including the lines that a cell's output left out.

        Args:
            hosts: The hosts to ask, as for `run`.
            ranks: The processes to ask, as for `run`.
            tail: How many of each host's last lines to keep. Lines over 10,000 bytes are then cut. None means all.
            grep: Text that a line must contain.
            internal: Whether to fetch tpunb's own log instead, as for a bug report.

        Returns:
            A dict of each rank's text. With `internal`, the keys are `"notebook"`, `"controller"`, `"host 0"`, etc.

        Raises:
            TpunbError: A host doesn't answer.

        Example:
            print(tpu.logs(grep="WARNING")[0])
        """
        chosen = self._session.ranks(hosts, ranks) or range(len(self.info.hosts))
        if internal:
            return read_internal(self._session, chosen, tail, grep)
        return LogsView(self.info, {rank: read_output(self._session, rank, tail, grep) for rank in chosen})

    def debug(self, host: int | None = None, *, rank: int | None = None) -> None:
        """Opens pdb on a host's last exception.

        Args:
            host: The host. With None it is the first host that raised.
            rank: The process, under `per_chip`.

        Raises:
            RemoteError: That host has no exception.

        Example:
            tpu.debug(host=2)
        """
        rank = self._session.last_raised if (host, rank) == (None, None) else self._rank_of(host, rank)
        command = None
        while True:
            try:
                output = self._session.run(Debug(command), (rank,))[rank]
                frontend.write("stdout", output.text)
                if output.is_finished:
                    return
            except DivergenceError as refusal:  # the command needed other hosts, and the next may not
                frontend.write("stdout", f"*** DivergenceError: {refusal}\n")
            try:
                command = input(f"(pdb, {self.info.rank_noun} {rank}) ")
            except (EOFError, KeyboardInterrupt, NotImplementedError):  # the last is from a front end without input
                command = "quit"

    def protect(self, *names: str, off: bool = False) -> CopiesView:
        """Keeps copies of variables in the hosts' memory, where they outlive a crash, a hang and a restart.

        A variable is copied now, after each cell that changes it, and at intervals during a run. A name means the
        variable that a cell would see, which in a pause may be a function's or a script's.

        Args:
            *names: The variables. With none, this only lists the copies.
            off: Whether to stop protecting them, and drop their copies. With no names, it drops all copies, also those
                of checkpoints.

        Returns:
            The view of all copies.

        Raises:
            TpunbError: A variable is not defined or can't be pickled, or the hosts have no room for its copy.

        Example:
            tpu.protect("state")
        """
        return protection.protect(self._session, names, off)

    def undo(self, *names: str) -> None:
        """Gives protected variables their previous values. A second call brings back the values that they had.

        It also brings back a variable of the cells that a script has replaced, even if that is not protected.

        Args:
            *names: The variables. With none, they are those that have changed last.

        Raises:
            TpunbError: A variable is not protected, or has had no other value.

        Example:
            tpu.undo("state")
        """
        protection.undo(self._session, names)

    def restart(self, replay: bool = False) -> None:
        """Starts fresh processes on the slice, whatever state the old ones are in. Only protected variables come back.

        Args:
            replay: Whether to run the setup cells again first, and to send again what was pushed.

        Raises:
            ConnectError: The processes could not be started, or a lost slice has no replacement.

        Example:
            tpu.restart(replay=True)
        """
        protection.restart(self._session, replay)

    def disconnect(self, release: bool = False) -> None:
        """Lets go of the slice. A connection without a name ends, and a named one stays up with its variables.

        Args:
            release: Whether to end a named connection too.

        Example:
            tpu.disconnect(release=True)
        """
        self._session.close(release or self.info.connection is None)

    def _rank_of(self, host: int | None, rank: int | None) -> int:
        """The one rank that a user means by a host, a rank, both or neither."""
        if rank is None:
            ranks = self._session.ranks([host or 0])
        else:
            ranks = self._session.ranks(None if host is None else [host], [rank])
        assert ranks
        return ranks[0]

    def _complete(self, code: str) -> Completions:
        # A host's first completion imports modules, which can take seconds when its cores are busy.
        return self._session.run_aside(Complete(code), seconds=5)

    def _describe(self, name: str) -> dict[str, str]:
        return self._session.run_aside(DescribeName(name), seconds=5)
