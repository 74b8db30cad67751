"""`tpunb simulate`, `up`, `down` and `status`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import time
from argparse import Namespace

from tpunb.client.session.connector import ask_cluster
from tpunb.cluster.launch import shells, ssh
from tpunb.cluster.launch import up as bring_up
from tpunb.cluster.launch.simulate import simulate as start_simulated
from tpunb.cluster.local.local_cluster import LocalCluster
from tpunb.cluster.local.running import running_ray
from tpunb.model.errors import TpunbError
from tpunb.model.generations import parse_type
from tpunb.model.units import count_of
from tpunb.protocol.notebook import ListSlices
from tpunb.views.detection import slices_table


def say(text: str) -> None:
    print(text, flush=True)


def _stay(cluster: LocalCluster) -> None:
    while cluster.is_running:
        time.sleep(0.5)


def simulate(args: Namespace) -> None:
    types = [parse_type(name, args.topology) for name in args.type]
    hosts = count_of(sum(kind.hosts for kind in types), "host")
    say(f"Starting a simulated {', '.join(kind.name for kind in types)}: {hosts}, with CPU devices.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster = start_simulated(types, separate_disks=args.separate_disks)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:  # Ctrl-C is how it ends
        stack.callback(cluster.stop)
        say(
            f"Ready. In a notebook on this machine, run:\n\n    %tpu_connect {cluster.wait(args.timeout)}\n\n"
            f"Other Ray clients need RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH={cluster.token_path}\n"
            "Press Ctrl-C to stop."
        )
        _stay(cluster)
        raise TpunbError("The simulated cluster has ended.")


def _remote_hosts(args: Namespace) -> ssh.Hosts | None:
    if (args.internal_ip or args.tunnel_through_iap) and args.gcloud is None:
        raise TpunbError("--internal-ip and --tunnel-through-iap say how gcloud logs in. Give --gcloud NAME too.")
    if args.ssh is not None:
        return ssh.Hosts(shells.over_ssh(args.ssh, args.ssh_option), args.dry_run, say)
    if args.gcloud is not None:
        tpu_vm = shells.TpuVm(args.gcloud, args.zone, args.project, args.internal_ip, args.tunnel_through_iap)
        return ssh.Hosts(tpu_vm.shells(args.dry_run), args.dry_run, say)
    return None


def up(args: Namespace) -> None:
    given = {
        f.name: getattr(args, f.name) for f in dataclasses.fields(bring_up.Options) if getattr(args, f.name) is not None
    }
    options = bring_up.Options(**given)
    if not 0 <= options.grace <= 86_400:
        raise TpunbError(f"--grace can't be {options.grace:g}. Give the seconds of notice, from 0 to 86400.")
    if hosts := _remote_hosts(args):
        if options.head or options.process_id is not None:
            raise TpunbError("--head and --process-id are for one host, and can't go with --ssh or --gcloud.")
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        return hosts.up(flags, args.python, args.pip, options.timeout)
    if args.python or args.pip:
        raise TpunbError("--python and --pip say what --ssh or --gcloud installs. Here, use pip itself.")
    found = bring_up.find_place(options)
    if found.local_process_id:
        return say("Another process starts this host's node.")
    if args.dry_run:
        role = (
            f"join {options.join or found.coordinator_address}"
            if options.join or found.process_id
            else "start Ray's head"
        )
        return say(
            f"This host is process {found.process_id} of {found.process_count}, by {found.method}, and would {role}."
        )
    token = sys.stdin.read().strip() if args.token_stdin else None
    if token == "" and "TPUNB_HOST_ID" in os.environ:  # or this host would make a token that no other has
        raise TpunbError(bring_up.NO_INPUT)
    node = bring_up.up(options, found, token, say)
    say(bring_up.connect_lines(node))
    # Slurm ends all that a step started, and a container ends with its first process.
    if args.block or found.method == "slurm" or os.getpid() == 1:
        _stay_in_foreground(node)


def _stay_in_foreground(node: LocalCluster) -> None:
    has_notice = False

    def pass_on(*_: object) -> None:
        nonlocal has_notice
        has_notice = True
        node.give_notice()

    signal.signal(signal.SIGTERM, pass_on)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:  # Ctrl-C is how it ends
        stack.callback(node.stop)
        say("Staying in the foreground. Ctrl-C stops this host's node, and SIGTERM first lets its run save.")
        _stay(node)
        if not has_notice and (log := bring_up.last_log(node)):
            raise TpunbError(f"This host's node has ended. Its last output:\n{log}")


def down(args: Namespace) -> None:
    if hosts := _remote_hosts(args):
        return hosts.down()
    node = LocalCluster.brought_up()
    if not node.is_running:
        return say("`tpunb up` has nothing running on this host.")
    role = node.first_node["role"]
    if not args.dry_run:
        node.stop()
    say(f"{'Would stop' if args.dry_run else 'Stopped'} this host's node, {role}.")


def status(args: Namespace) -> None:
    node, deadline = LocalCluster.brought_up(), time.monotonic() + args.wait
    while node.is_running and not node.address and time.monotonic() < deadline:
        time.sleep(0.2)
    if node.is_running:
        say(f"This host is {node.first_node['role']}{'' if node.address else ', and has not joined its head yet'}.")
    if not (address := args.address or os.getenv("RAY_ADDRESS") or running_ray()):
        log = "" if node.is_running else bring_up.last_log(node)
        last_words = f"\nThe last node here said:\n{log}" if log else ""
        raise TpunbError(f"No Ray cluster is in sight. Run `tpunb up`, or give an address.{last_words}")
    slices = ask_cluster(address, ListSlices(max(0, deadline - time.monotonic())))
    say(slices_table(slices).text() if slices else "The cluster has no TPU slice.")
    if args.wait and (not slices or any(found.missing for found in slices)):
        raise TpunbError(f"Not all hosts have joined within {args.wait:g} s. Run `tpunb status` on those that haven't.")
    if node.address:
        say("\n" + bring_up.connect_lines(node))
