"""Magics that look at what is on the slice."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import tpunb
from tpunb.magics.parsing import argument, magic, split_names


@magic(rest="[EXPR]")
def tpu_mesh(shell: Any, args: Namespace) -> Any:
    """Draw the chips, hosts and links; with a mesh or an array, how its axes lie on them."""
    return tpunb.current().mesh(args.rest or None)


@magic(rest="EXPR")
def tpu_sharding(shell: Any, args: Namespace) -> Any:
    """Show which device holds which part of an array, or of each array in a pytree."""
    return tpunb.current().sharding(args.rest)


@magic(rest="EXPR")
def tpu_inspect(shell: Any, args: Namespace) -> Any:
    """Show the values in an array or a pytree: statistics, NaNs and replicas that disagree."""
    return tpunb.current().inspect(args.rest)


@magic(rest="[EXPR]")
def tpu_memory(shell: Any, args: Namespace) -> Any:
    """Show each device's memory, and the variables that hold it; with an expression, only what that holds."""
    return tpunb.current().memory(args.rest or None)


@magic(
    argument("--inputs", "arrays whose shards the cell sees", nargs="+", required=True, metavar="NAME"),
    argument("--outputs", "variables that become global arrays", nargs="+", default=[], metavar="NAME"),
    kind="cell",
    cell_runs_on_hosts=True,
)
def tpu_colocated(shell: Any, args: Namespace, cell: str) -> None:
    """Run a cell on the hosts once for each local shard, with the inputs as NumPy arrays."""
    tpunb.current().per_shard(cell, split_names(args.inputs), split_names(args.outputs))
