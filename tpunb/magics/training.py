"""Magics that start, follow and compare runs."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError

import tpunb
from tpunb.magics.parsing import NO_GUARD, TRUST_REPLICAS, argument, magic, split_command, switch

_RUN = argument("run", "the run's name; by default, the one that is running", nargs="?", metavar="RUN")
_RUN_FLAGS = (
    argument("--name", "the name to store the run under", metavar="NAME"),
    switch("--background", "free the notebook; other cells then run between two steps"),
    argument(
        "--retries",
        "after a lost host, restart and run the code again, up to N times (0)",
        type=int,
        default=0,
        metavar="N",
    ),
    argument("--dataset", "split this Ray dataset across the hosts", action="append", default=[], metavar="NAME=VAR"),
    argument("--whole", "give every host all of this dataset", action="append", default=[], metavar="NAME"),
    argument("--tokens-per-step", "the tokens in one step, to show throughput", type=float, metavar="N"),
    argument(
        "--flops-per-step",
        "the operations in one step, to show throughput and, on a TPU, utilisation",
        type=float,
        metavar="N",
    ),
    argument("--tensorboard", "copy the metrics to this directory on host 0, for TensorBoard", metavar="DIR"),
    argument("--wandb", "copy the metrics to this Weights & Biases project", metavar="PROJECT"),
    argument("--track", "record this scalar variable at every step", action="append", default=[], metavar="NAME"),
    switch("--stop-on-nan", "pause at the first metric that is not finite, and say how to go back"),
    NO_GUARD,
    TRUST_REPLICAS,
)


def _run_options(shell: Any, args: Namespace) -> dict[str, Any]:
    datasets = {}
    for setting in args.dataset:
        name, _, variable = setting.partition("=")
        if not name or not variable.isidentifier():
            raise UsageError(f"Can't read --dataset {setting}. Write NAME=VAR, such as train=train_ds.")
        datasets[name] = shell.user_ns.get(variable, variable)  # the notebook's, or else host 0's
    if unknown := set(args.whole) - set(datasets):
        raise UsageError(f"--whole {min(unknown)} names no dataset. Add --dataset {min(unknown)}=VAR.")
    return {
        "datasets": datasets,
        "dataset_config": [name for name in datasets if name not in args.whole],
        "name": args.name,
        "background": args.background,
        "retries": args.retries,
        "guard": not args.no_guard,
        "trust_replicas": args.trust_replicas,
        "tokens_per_step": args.tokens_per_step,
        "flops_per_step": args.flops_per_step,
        "tensorboard": args.tensorboard,
        "wandb": args.wandb,
        "stop_on_nan": args.stop_on_nan,
        "track": args.track,
    }


@magic(*_RUN_FLAGS, kind="cell", cell_runs_on_hosts=True)
def tpu_train(shell: Any, args: Namespace, cell: str) -> None:
    """Run a training loop on the hosts, with a live dashboard. Variables persist there."""
    tpunb.current().train(cell, **_run_options(shell, args))


@magic(
    *_RUN_FLAGS,
    switch("--fresh", "start in new workers, even if that drops the cells' variables"),
    switch("-m", "run a module, as python -m does"),
    rest="SCRIPT [ARG ...]",
)
def tpu_run(shell: Any, args: Namespace) -> None:
    """Run an unchanged script on the hosts, with a live dashboard. All that follows its name is its own."""
    script, *words = split_command(shell, args.rest)
    tpunb.current().run_script(script, words, args.m, fresh=args.fresh, **_run_options(shell, args))


@magic(_RUN)
def tpu_pause(shell: Any, args: Namespace) -> None:
    """Hold a background run between two steps. Cells and views then see its local variables."""
    from tpunb.client.runs import catalog  # here, so that loading the extension is quick

    catalog.find(args.run, running=True).pause()


@magic(_RUN)
def tpu_resume(shell: Any, args: Namespace) -> None:
    """Let a run or a cell go on after %tpu_pause or breakpoint()."""
    from tpunb.client.runs import catalog  # here, so that loading the extension is quick

    if args.run is None:
        tpunb.current().resume()
    else:
        catalog.find(args.run).resume()


@magic(_RUN, switch("--no-wait", "free the notebook; the dashboard stays live while other cells run"))
def tpu_watch(shell: Any, args: Namespace) -> None:
    """Show a run's dashboard, live until it ends. Interrupting stops only the watching."""
    from tpunb.client.runs import catalog  # here, so that loading the extension is quick

    catalog.find(args.run).watch(wait=not args.no_wait)


@magic(_RUN)
def tpu_stop(shell: Any, args: Namespace) -> Any:
    """End a run at the same step on all hosts, or end a cell that is paused."""
    from tpunb.client import connect  # here, so that loading the extension is quick
    from tpunb.client.runs import catalog, paused_cells

    connection = connect.current_connection()
    if args.run is None and connection and paused_cells.find(connection.tpu._session):
        return connection.tpu.resume(stop=True)
    run = catalog.find(args.run, running=True).stop()
    return run.dashboard().in_brief() if run._follower.is_on_page else run.dashboard()


@magic(argument("runs", "the runs to overlay; with none, all are listed", nargs="*", metavar="RUN"))
def tpu_runs(shell: Any, args: Namespace) -> Any:
    """List the stored runs, or overlay some. It needs no connection."""
    from tpunb.client.runs import catalog  # here, so that loading the extension is quick

    return catalog.compare(args.runs)
