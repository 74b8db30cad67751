"""Magics for copies of variables in the hosts' memory."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import tpunb
from tpunb.magics.parsing import argument, magic, split_names, switch


@magic(
    switch("--off", "stop protecting them, or all, and drop the copies"),
    argument("names", "variables on the hosts; with none, list the copies", nargs="*", metavar="VAR"),
)
def tpu_protect(shell: Any, args: Namespace) -> Any:
    """Keep copies of variables in the hosts' memory, safe from a crash, a restart or a careless cell."""
    return tpunb.current().protect(*split_names(args.names), off=args.off)


@magic(argument("names", "protected variables; by default, those that changed last", nargs="*", metavar="VAR"))
def tpu_undo(shell: Any, args: Namespace) -> None:
    """Give protected variables their previous values. A second undo brings back the values that they had."""
    tpunb.current().undo(*split_names(args.names))
