"""The `tpunb` command."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import time

from tpunb import __version__
from tpunb.cluster.simulate import simulate
from tpunb.records.errors import TpunbError
from tpunb.records.generations import parse_type
from tpunb.records.units import count_of


def _simulate(args: argparse.Namespace) -> None:
    kind = parse_type(args.type, args.topology)
    print(f"Starting a simulated {kind.name}: {count_of(kind.hosts, 'host')}, with CPU devices.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster = simulate(kind)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(cluster.stop)
        address = cluster.wait(args.timeout)
        print(
            f"Ready. In a notebook on this machine, run:\n\n    %tpu_connect {address}\n\n"
            f"Other Ray clients need RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH={cluster.token_path}\n"
            "Press Ctrl-C to stop.",
            flush=True,
        )
        while cluster.address:
            time.sleep(0.5)
        raise TpunbError("The simulated cluster has ended.")


def main() -> None:
    parser = argparse.ArgumentParser("tpunb", description="Notebooks on TPU slices.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("simulate", help="run a simulated slice in the foreground", allow_abbrev=False)
    command.add_argument("type", metavar="TYPE", help="such as v6e-16 or v5p-32")
    command.add_argument("--topology", help="such as 4x4")
    command.add_argument("--timeout", type=float, default=180, metavar="SECONDS", help="how long it may take to start")
    command.set_defaults(run=_simulate)
    args = parser.parse_args()
    try:
        args.run(args)
    except TpunbError as error:
        sys.exit(f"tpunb: {error}")
