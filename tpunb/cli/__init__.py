"""The `tpunb` command."""

from __future__ import annotations

import argparse
import sys

from tpunb.model.errors import TpunbError
from tpunb.model.options import GRACE_SECONDS, START_SECONDS
from tpunb.process.entry_points import EntryPoint
from tpunb.version import __version__


def _add_remote_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("on many hosts, from here")
    way = group.add_mutually_exclusive_group()
    way.add_argument("--ssh", metavar="HOST,...", help="the hosts, as ssh names them")
    way.add_argument("--gcloud", metavar="NAME", help="the name of a TPU VM, for all of its hosts")
    group.add_argument("--zone", help="the TPU VM's zone, with --gcloud")
    group.add_argument("--project", help="the TPU VM's project, with --gcloud")
    route = group.add_mutually_exclusive_group()
    route.add_argument("--internal-ip", action="store_true", help="with --gcloud: log in at the internal addresses")
    route.add_argument("--tunnel-through-iap", action="store_true", help="with --gcloud: log in through IAP")
    group.add_argument(
        "--ssh-option",
        action="append",
        default=[],
        metavar="K=V",
        help="an option for ssh, as its -o takes it; can be repeated",
    )
    command.add_argument("--dry-run", action="store_true", help="print what would be done")


def _add_up_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("this host's place, where detection can't tell").add_argument
    add("--method", help="the one environment to try; %%tpu_detect lists them")
    add("--coordinator", metavar="HOST", help="process 0's host")
    add("--process-id", type=int, metavar="N", help="this host's number")
    add("--process-count", type=int, metavar="N", help="the number of hosts")
    add("--accelerator", metavar="TYPE", help="the slice's type, such as v6e-16")
    add("--topology", metavar="SHAPE", help="the slice's shape, such as 4x4")
    add("--slice", metavar="NAME", help="the slice's name")
    add = command.add_argument
    add("--head", action="store_true", default=None, help="start a head without chips, for slices to --join")
    add("--join", metavar="ADDRESS", help="join the head at HOST:6379, and start none")
    add("--simulate", metavar="TYPE", help="use CPU devices, as a host of such a slice")
    add("--port", type=int, help="the port of Ray's head (6379)")
    add("--client-port", type=int, metavar="PORT", help="the port for ray:// (10001)")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"how long Ray's start may go without progress ({START_SECONDS:g})",
    )
    add("--grace", type=float, metavar="SECONDS", help=f"how long a run has to save after SIGTERM ({GRACE_SECONDS:g})")
    add("--block", action="store_true", help="stay in the foreground, as a pod's command must")
    add("--token-stdin", action="store_true", help="read the token from standard input")
    add("--python", metavar="PATH", help="with --ssh or --gcloud: use this interpreter, and install no environment")
    add("--pip", action="append", default=[], metavar="PKG", help="with --ssh or --gcloud: install this too")
    _add_remote_flags(command)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tpunb", description="Notebooks on TPU slices.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def add_command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Each is imported only when it is run, so that --help is quick.
        command.set_defaults(function=EntryPoint(f"tpunb.cli.{module}", name.replace("-", "_")))
        return command

    _add_up_flags(add_command("up", "clusters", "start or join Ray on this host, or on all of a slice's"))
    _add_remote_flags(add_command("down", "clusters", "stop what `tpunb up` started"))
    status = add_command("status", "clusters", "show this host's node, and the cluster's slices")
    status.add_argument(
        "--wait",
        type=float,
        default=0,
        metavar="SECONDS",
        help="wait this long for every slice to have all its hosts (0)",
    )
    doctor = add_command("doctor", "doctor", "check every host for what would stop a connection")
    doctor.add_argument(
        "--selftest", action="store_true", help="also connect, test the main features, and measure the runtime"
    )
    doctor.add_argument("--simulate", metavar="TYPE", help="run the self-test on a simulated slice")
    doctor.add_argument("--python", metavar="PATH", help="check this interpreter on the hosts, such as torch_xla's")
    doctor.add_argument("--report", metavar="FILE", help="also run the self-test, and write a zip for a bug report")
    for command in (status, doctor):
        command.add_argument(
            "address", nargs="?", metavar="ADDRESS", help="the cluster's address, if it isn't this host's"
        )
    simulate = add_command("simulate", "clusters", "run simulated slices in the foreground")
    simulate.add_argument("type", nargs="+", metavar="TYPE", help="the type of each slice, such as v6e-16")
    simulate.add_argument("--topology", metavar="SHAPE", help="the slice's shape, such as 4x4")
    simulate.add_argument(
        "--separate-disks", action="store_true", help="give each host an empty directory of its own to work in"
    )
    simulate.add_argument(
        "--timeout",
        type=float,
        default=START_SECONDS,
        metavar="SECONDS",
        help=f"how long its start may go without progress ({START_SECONDS:g})",
    )
    libtpu = add_command("install-libtpu", "libtpu", "install the TPU's runtime and compiler in this environment")
    libtpu.add_argument("--optional", action="store_true", help="on a machine without chips, only warn if that fails")
    return parser


def main() -> None:
    args = build_parser().parse_args()
    try:
        args.function.load()(args)
    except TpunbError as error:
        sys.exit(f"tpunb: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
