"""Magics that show collectives, and plan for other slices."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError

import tpunb
from tpunb.magics.parsing import argument, flags, magic, switch


@magic(
    argument("--axis", "the mesh axes to run it over, such as data or data,model", metavar="A"),
    argument("--out", "keep the result on the hosts, under this name", metavar="NAME"),
    argument("--dim", "the dimension that is joined or split", type=int, metavar="N"),
    argument("--shift", "how many places ppermute moves each block (1)", type=int, metavar="N"),
    switch("--bench", "time it at many sizes, over each axis"),
    argument("op", "psum, pmean, pmax, pmin, all_gather, reduce_scatter, all_to_all or ppermute", metavar="OP"),
    rest="EXPR",
)
def tpu_collective(shell: Any, args: Namespace) -> Any:
    """Run one collective on an array, and draw what each device held before and after."""
    return tpunb.current().collective(expr=args.rest, **flags(args))


@magic(rest="CALL")
def tpu_comms(shell: Any, args: Namespace) -> Any:
    """List the collectives that the compiler puts into a call, without running it."""
    return tpunb.current().comms(args.rest)


@magic(
    argument(
        "--mesh",
        "the target's mesh, such as data=16,model=4; -1 takes what is left, and several search",
        metavar="AXES",
    ),
    argument("--tokens-per-step", "the tokens in one step, to show throughput and MFU", type=float, metavar="N"),
    argument("type", "the slice's type, such as v5p-128, or a list to compare: v6e-16,v6e-64", metavar="TYPE"),
    kind="line_cell",
    rest="[CALL]",
)
def tpu_plan(shell: Any, args: Namespace, cell: str | None) -> Any:
    """Compile a call for a slice that you don't have. The cell form needs no connection; end it with the call."""
    if (cell is None) == (not args.rest):
        raise UsageError(
            "Write %tpu_plan TYPE CALL on one line, or %%tpu_plan TYPE above a cell that ends in the call."
        )
    if cell is None:
        return tpunb.current().plan(args.type, args.rest, args.mesh, tokens_per_step=args.tokens_per_step)
    return tpunb.plan(args.type, cell, args.mesh, shell.user_ns, tokens_per_step=args.tokens_per_step)
