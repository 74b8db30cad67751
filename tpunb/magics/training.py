"""Magics that start, follow and compare runs."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError

import tpunb
from tpunb.magics.parsing import NO_GUARD, TRUST_REPLICAS, argument, magic, switch

_RUN = argument("run", "the run's name; by default, the one that is running", nargs="?", metavar="RUN")


@magic(
    argument("--name", "the name to store the run under (run)", metavar="NAME"),
    switch("--background", "free the notebook; other cells then run between two steps"),
    argument(
        "--retries",
        "after a lost host, restart and run the cell again, up to N times (0)",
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
    NO_GUARD,
    TRUST_REPLICAS,
    kind="cell",
    cell_runs_on_hosts=True,
)
def tpu_train(shell: Any, args: Namespace, cell: str) -> None:
    """Run a training loop on the hosts, with a live dashboard. Variables persist there."""
    datasets = {}
    for setting in args.dataset:
        name, _, variable = setting.partition("=")
        if not name or not variable.isidentifier():
            raise UsageError(f"Can't read --dataset {setting}. Write NAME=VAR, such as train=train_ds.")
        datasets[name] = shell.user_ns.get(variable, variable)  # the notebook's, or else host 0's
    if unknown := set(args.whole) - set(datasets):
        raise UsageError(f"--whole {min(unknown)} names no dataset. Add --dataset {min(unknown)}=VAR.")
    tpunb.current().train(
        cell,
        datasets=datasets,
        dataset_config=[name for name in datasets if name not in args.whole],
        name=args.name,
        background=args.background,
        retries=args.retries,
        guard=not args.no_guard,
        trust_replicas=args.trust_replicas,
        tokens_per_step=args.tokens_per_step,
        flops_per_step=args.flops_per_step,
    )


@magic(_RUN)
def tpu_watch(shell: Any, args: Namespace) -> None:
    """Show a run's dashboard, live until it ends. Interrupting stops only the watching."""
    from tpunb.client.runs import catalog  # here, so that loading the extension is quick

    catalog.find(args.run).watch()


@magic(_RUN)
def tpu_stop(shell: Any, args: Namespace) -> Any:
    """End a run's loop at the same step on all hosts."""
    from tpunb.client.runs import catalog  # here, so that loading the extension is quick

    return catalog.find(args.run, running=True).stop().dashboard()


@magic(argument("runs", "the runs to overlay; with none, all are listed", nargs="*", metavar="RUN"))
def tpu_runs(shell: Any, args: Namespace) -> Any:
    """List the stored runs, or overlay some. It needs no connection."""
    from tpunb.client.runs import catalog  # here, so that loading the extension is quick

    return catalog.compare(args.runs)
