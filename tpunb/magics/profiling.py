"""The magic that takes and opens profiles."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from IPython.core.error import UsageError

import tpunb
from tpunb.magics.parsing import argument, flags, magic


@magic(
    argument("--steps", "how many of the live run's next steps to profile (3)", type=int, metavar="N"),
    argument("--save", "keep the raw traces here, with a timeline for Perfetto", metavar="DIR"),
    argument("--open", "show a saved trace or log directory; it needs no connection", metavar="PATH"),
    kind="line_cell",
    cell_runs_on_hosts=True,
)
def tpu_profile(shell: Any, args: Namespace, cell: str | None) -> Any:
    """Show where the time goes: in the cell below, in the next steps of the live run, or in a saved profile."""
    if args.open is not None:
        if cell is not None or args.steps is not None or args.save is not None:
            raise UsageError("--open shows a profile that was taken before. Write %tpu_profile --open PATH by itself.")
        return tpunb.read_profile(args.open)
    if cell is not None and args.steps is not None:
        raise UsageError("%%tpu_profile profiles the whole cell. For a run's steps, write %tpu_profile --steps N.")
    return tpunb.current().profile(cell, **flags(args))
