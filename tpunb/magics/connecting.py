"""Magics that manage the connection."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import tpunb
from tpunb.magics.parsing import argument, flags, magic, switch


@magic(
    argument("address", "the address of the Ray cluster: HOST:6379, or ray://HOST:10001", nargs="?", metavar="ADDRESS"),
    argument("--simulate", "simulate a slice of this type on CPU, such as v6e-16", metavar="TYPE"),
    switch("--separate-disks", "give each simulated host an empty directory of its own, as real hosts have"),
    argument("--hbm", "give each simulated device this much memory, such as 64MiB", metavar="SIZE"),
    argument("--accelerator", "take only a slice of this type or generation", metavar="TYPE"),
    argument("--topology", "take only a slice of this shape, such as 4x4", metavar="SHAPE"),
    argument("--slice", "take only the slice of this name, or these: a,b", metavar="NAME"),
    argument("--num-slices", "join this many slices of one type", type=int, metavar="N"),
    argument("--backend", "the framework to start: jax, or torch_xla", metavar="NAME"),
    switch("--per-chip", "with torch_xla, start one process per chip in place of SPMD"),
    switch("--debug", "have the framework say why it compiles"),
    argument("--name", "make the connection outlive the kernel, or come back to it", metavar="NAME"),
    argument("--idle", "release a named connection after this long unused (1h)", metavar="DURATION"),
    switch("--takeover", "take a named connection from the notebook that holds it"),
    argument("--env", "set a variable in the workers; can be repeated", action="append", metavar="K=V"),
    argument("--pip", "install a package for the workers; can be repeated", action="append", metavar="PKG"),
    argument("--python", "the interpreter that the workers run", metavar="PATH"),
    argument("--timeout", "how long each stage of connecting may go without progress", metavar="SECONDS"),
)
def tpu_connect(shell: Any, args: Namespace) -> None:
    """Reserve a whole slice and start the framework on it."""
    tpunb.connect(**flags(args))


@magic(argument("--method", "the one environment to try, such as slurm", metavar="M"))
def tpu_detect(shell: Any, args: Namespace) -> Any:
    """Say which kind of cluster this machine is in, and list that cluster's slices."""
    return tpunb.detect(args.method)


@magic(switch("--watch", "keep it up to date until interrupted"))
def tpu_status(shell: Any, args: Namespace) -> Any:
    """Show the hosts, their load and memory, and what is running."""
    return tpunb.current().status(watch=args.watch)


@magic(switch("--replay", "rerun the --setup cells and the pushes, in order"))
def tpu_restart(shell: Any, args: Namespace) -> None:
    """Start fresh processes on the same slice. Variables are lost."""
    tpunb.current().restart(args.replay)


@magic(switch("--release", "end a named connection too"))
def tpu_disconnect(shell: Any, args: Namespace) -> None:
    """Let go of the slice. A named connection stays up unless it is released."""
    from tpunb.client import connect  # here, so that loading the extension is quick

    shell.meta["tpunb"].auto = False
    if connect.current_connection() is None:
        refused = connect.take_refused() if args.release else None
        if refused:
            refused.release()
            return print(f"Released the connection {refused.name!r}, which another version of tpunb had started.")
        return print("Not connected.")
    tpu = tpunb.current()
    tpu.disconnect(args.release)
    stays = not tpu._session.released
    after = f"It stays up as --name {tpu.info.connection}." if stays else "It is released."
    print(f"Disconnected from {tpu.info.name} ({tpu.info.title}). {after}")
