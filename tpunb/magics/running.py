"""Magics that run code on the hosts and move values."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError

import tpunb
from tpunb.files.places import refuse_url
from tpunb.magics.parsing import (
    HOSTS,
    NO_GUARD,
    RANK,
    RANKS,
    TRUST_REPLICAS,
    argument,
    flags,
    magic,
    split_names,
    switch,
)
from tpunb.model.units import count_of


@magic(
    HOSTS,
    RANKS,
    switch("--setup", "remember the cell for %%tpu_restart --replay"),
    NO_GUARD,
    TRUST_REPLICAS,
    kind="line_cell",
    rest="[CODE]",
    cell_runs_on_hosts=True,
)
def tpu(shell: Any, args: Namespace, cell: str | None) -> None:
    """Run a cell, or a line of code, on the hosts. Variables persist there."""
    if cell is not None and args.rest:
        raise UsageError(f"%%tpu takes only flags on its first line, not {args.rest!r}. See %tpu --help.")
    if cell is None and not args.rest:
        raise UsageError("%tpu needs code after it. For a whole cell, write %%tpu.")
    tpunb.current().run(
        args.rest if cell is None else cell,
        args.hosts,
        ranks=args.ranks,
        setup=args.setup,
        guard=not args.no_guard,
        trust_replicas=args.trust_replicas,
    )


@magic(argument("mode", "on or off", choices=("on", "off")))
def tpu_auto(shell: Any, args: Namespace) -> None:
    """Send plain cells to the hosts. Cells that use %%local or a tpunb magic stay here."""
    if args.mode == "on":
        tpunb.current()
    shell.meta["tpunb"].auto = args.mode == "on"
    print("Cells run on the hosts; %%local runs one here." if args.mode == "on" else "Cells run here.")


@magic(kind="cell")
def local(shell: Any, args: Namespace, cell: str) -> None:
    """Run this cell in the notebook's own kernel, also under %tpu_auto on."""
    exec(shell.transform_cell(f"%%local\n{cell}"), shell.user_ns)  # only reached by a direct call


@magic(HOSTS, RANKS, argument("names", "variables of this notebook", nargs="+", metavar="NAME"))
def tpu_push(shell: Any, args: Namespace) -> None:
    """Copy variables to the hosts."""
    names = split_names(args.names)
    if missing := [name for name in names if name not in shell.user_ns]:
        raise UsageError(f"This notebook has no variable {missing[0]!r}. Assign it in a local cell first.")
    tpunb.current().push({name: shell.user_ns[name] for name in names}, args.hosts, ranks=args.ranks)


@magic(
    argument("--host", "whose value to take (0)", type=int, metavar="N"),
    RANK,
    argument("--max-bytes", "refuse a larger value (2GiB)", metavar="SIZE"),
    rest="EXPR",
)
def tpu_pull(shell: Any, args: Namespace) -> Any:
    """Return the value of an expression on the hosts. Arrays come back whole, as NumPy arrays."""
    return tpunb.current().pull(args.rest, **flags(args))


@magic(
    argument("paths", "directories or files (this directory)", nargs="*", metavar="PATH"),
    argument("--max-bytes", "refuse more than this (20MiB)", metavar="SIZE"),
    switch("--off", "stop sending changes; the hosts keep what they have"),
)
def tpu_sync(shell: Any, args: Namespace) -> None:
    """Ship local modules and small files to the hosts, and keep them current there."""
    options = flags(args)
    tpunb.current().sync(*options.pop("paths"), **options)


@magic(
    HOSTS,
    switch("--overwrite", "replace local files that have other contents"),
    argument("path", "a file or a folder on the hosts, or a pattern such as *.csv", metavar="PATH"),
    argument("dest", "where to put it (under its own name, in this directory)", nargs="?", metavar="DEST"),
)
def tpu_fetch(shell: Any, args: Namespace) -> None:
    """Copy a file or a folder from the hosts. Files that differ between hosts are all kept."""
    tpunb.current().fetch(**flags(args))


@magic()
def tpu_stacks(shell: Any, args: Namespace) -> Any:
    """Show which line of code each host is running."""
    return tpunb.current().stacks()


@magic(
    HOSTS,
    RANKS,
    argument("--tail", "only the last N lines of each host (200, unless saving)", type=int, metavar="N"),
    argument("--grep", "only lines that contain this text", metavar="TEXT"),
    argument("--save", "write them to files in this directory instead", metavar="DIR"),
    switch("--internal", "show tpunb's own log, for a bug report; it needs no connection"),
)
def tpu_logs(shell: Any, args: Namespace) -> Any:
    """Show what the hosts have printed, including what a cell left out."""
    from tpunb.client import connect, logs  # here, so that loading the extension is quick

    refuse_url(args.save or "", "%tpu_logs --save")
    tail = 200 if args.tail is None and args.save is None else args.tail
    found: Mapping[Any, str]
    if args.internal and connect.current_connection() is None:
        found = logs.read_internal(None, (), tail, args.grep)
    else:
        found = tpunb.current().logs(args.hosts, ranks=args.ranks, tail=tail, grep=args.grep, internal=args.internal)
    if args.save is None:
        return found
    prefix = "internal" if args.internal else tpunb.current().info.rank_noun
    directory = Path(os.path.expanduser(args.save))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for key, text in found.items():
            (directory / f"{prefix}-{key}.log".replace(" ", "-")).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Can't write to {directory}: {error.strerror}. Choose another directory.") from None
    print(f"Wrote {count_of(len(found), 'log')} to {directory}.")
    return None


@magic(argument("--host", "whose exception to open (the first that raised)", type=int, metavar="N"), RANK)
def tpu_debug(shell: Any, args: Namespace) -> None:
    """Open pdb on a host's last exception."""
    tpunb.current().debug(args.host, rank=args.rank)
