"""`tpunb up` on one host: it finds its place, and starts or joins Ray."""

from __future__ import annotations

import fcntl
import os
import re
import socket
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tpunb.cluster import addresses, tokens
from tpunb.cluster.detect import machine, placement
from tpunb.cluster.detect.placement import Placement
from tpunb.cluster.launch.simulate import simulated_node
from tpunb.cluster.local.local_cluster import LocalCluster
from tpunb.cluster.slices import IN_MULTISLICE
from tpunb.model.errors import ConnectError
from tpunb.model.generations import parse_type
from tpunb.model.hosts import join_address
from tpunb.model.options import GRACE_SECONDS, START_SECONDS
from tpunb.model.patience import Patience
from tpunb.version import __version__

HEAD_SECONDS = 20.0  # after which a host goes on waiting in the background
SHARED_HOME_SECONDS = 20.0
JOINING = "Joining the head at"
NO_HEAD = "The head doesn't answer yet."
NO_INPUT = "The input was cut short, as happens when gcloud logs in again."
Say = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    """The flags of `tpunb up` that concern one host."""

    method: str | None = None
    coordinator: str | None = None
    process_count: int | None = None
    process_id: int | None = None
    head: bool = False
    join: str | None = None
    accelerator: str | None = None
    simulate: str | None = None
    topology: str | None = None
    slice: str | None = None
    port: int = 6379
    client_port: int = 10001
    timeout: float = START_SECONDS
    grace: float = GRACE_SECONDS


def hardware_node(place: machine.SliceHost) -> dict[str, Any]:
    """Returns the plan of a Ray node on a host with real TPU chips."""
    env = place.ray_environment()
    labels = {IN_MULTISLICE: "true"} if machine.tpu_metadata("MEGASCALE_NUM_SLICES") not in (None, "1") else {}
    node = {"cpus": os.cpu_count(), "resources": {"TPU": place.type.chips_per_host}, "labels": labels}
    # These variables are only for Ray's labels. Workers get the machine's own values back, for libtpu.
    return node | {"env": env, "worker_env": {name: os.getenv(name) for name in env}}


def find_place(options: Options) -> Placement:
    """Returns this host's place in the cluster, from the flags and the detected environment."""
    if options.head:
        return Placement("--head", options.coordinator or addresses.own_ip(), 1, 0)
    found = placement.place(
        options.method, options.coordinator, options.process_count, options.process_id, skip=["ray"]
    )
    if found.process_id is None or not (found.coordinator_address or options.join):
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in found.rejected.items())
        raise ConnectError(
            f"Can't tell where this host stands.{reasons}\nGive --coordinator HOST and --process-id N; or --head for "
            "a head without chips; or start all hosts from here, with --ssh or --gcloud."
        )
    return found if options.process_id is not None else _among_hosts(found)


def _among_hosts(found: Placement) -> Placement:
    """Converts a place among tasks to a place among hosts. A launcher may start several tasks per host."""
    if found.method == "slurm" and {"SLURM_NODEID", "SLURM_STEP_NUM_NODES"} <= os.environ.keys():
        number, count = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_STEP_NUM_NODES"])
        return replace(found, process_id=number, process_count=count)
    tasks_per_host = int(os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE", "1")) if found.method in ("ompi", "mpi4py") else 1
    host_count = found.process_count and found.process_count // tasks_per_host
    return replace(found, process_id=(found.process_id or 0) // tasks_per_host, process_count=host_count)


def slice_name(coordinator: str) -> str:
    """Makes a name for a slice that has none, from its coordinator. Ray treats slices with the same name as one."""
    host = socket.gethostname() if addresses.is_loopback(coordinator) else coordinator
    name = re.sub(r"[^A-Za-z0-9]+", "-", f"slice-{host}").rstrip("-")
    return name if len(name) <= 50 else f"{name[:41]}-{zlib.crc32(host.encode()):08x}"


def _describe_node(options: Options, found: Placement) -> tuple[dict[str, Any], str]:
    """Returns the plan of this host's Ray node, and a phrase that describes its role to the user."""
    if options.head:
        return {"cpus": os.cpu_count(), "resources": {"TPU": 0}, "labels": {}, "env": {}}, "a head without chips"
    host, number = addresses.parse_address(found.coordinator_address or "localhost")[0], found.process_id or 0
    name = slice_name(host)
    if options.simulate:
        kind = parse_type(options.simulate, options.topology)
        place = machine.SliceHost(f"sim-{kind.name}", kind, number % kind.hosts)
    elif machine.chip_paths():
        place = machine.own_place(name, number, options.accelerator, options.topology)
    else:
        raise ConnectError("This host has no TPU chips. To try a cluster on CPU devices, add --simulate TYPE.")
    name_is_made_up = place.name in (name, f"sim-{place.type.name}")
    has_several_slices = (found.process_count or 1) > place.type.hosts
    if options.slice or (name_is_made_up and has_several_slices):
        suffix = f"-{number // place.type.hosts}" if has_several_slices else ""
        place = machine.SliceHost((options.slice or place.name) + suffix, place.type, place.worker_id)
    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", place.name, re.ASCII):
        raise ConnectError(
            f"{place.name!r} can't name a slice in Ray. Give --slice up to 63 letters, digits and dashes."
        )
    node = simulated_node(place) if options.simulate else hardware_node(place)
    type_name = f"simulated {place.type.name}" if options.simulate else place.type.name
    return node, f"worker {place.worker_id} of {place.name} ({type_name})"


def _head_ip(host: str, seconds: float) -> str:
    """Returns the IP address at which the head should listen. Waits up to `seconds` for `host` to resolve."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            ip = addresses.route_to(host)[0]
            break
        except OSError as error:  # a pod's own name takes a moment to appear
            if time.monotonic() > deadline:
                raise ConnectError(f"Can't find the coordinator {host} ({error}). Give --coordinator HOST.") from None
            time.sleep(0.5)
    if addresses.is_loopback(ip) and not addresses.is_loopback(host):
        return addresses.own_ip()  # many systems give their own name a loopback address
    return ip


def _check_free(ip: str, port: int, flag: str) -> None:
    """Raises a ConnectError if the head can't listen at this address. `flag` is the flag that sets the port."""
    try:
        socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise ConnectError(
            f"This host is process 0, and can't listen at {ip}:{port} ({error}). If that isn't its address, give "
            f"--coordinator HOST on all hosts. If Ray already runs here, connect to it; or choose another {flag}."
        ) from None


def _token(is_head: bool, say: Say) -> str:
    """Returns the cluster's token. If there is none, the head makes one and the other hosts wait for it."""
    if token := tokens.find() or machine.metadata("tpunb-token"):
        return token
    if is_head:
        say(f"Made a token, in {tokens.default_path()}. Every host and notebook needs that file.")
        return tokens.create()
    say(f"Waiting {SHARED_HOME_SECONDS:g} s for process 0's token, in case the home directory is shared.")
    deadline = time.monotonic() + SHARED_HOME_SECONDS
    while not (token := tokens.find()):
        if time.monotonic() > deadline:
            raise ConnectError(
                f"This host has no token. Copy process 0's {tokens.default_path()} here, or set RAY_AUTH_TOKEN, and "
                "run this again. `tpunb up --gcloud` and `tpunb up --ssh` hand it out for you."
            )
        time.sleep(0.2)
    return token


def last_log(node: LocalCluster) -> str:
    """Returns the end of the node's log."""
    return node.log_path.read_text(errors="replace").strip()[-1500:] if node.log_path.exists() else ""


def _wait(node: LocalCluster, options: Options, say: Say) -> None:
    """Waits until the node is up. If its head doesn't answer, returns early and leaves the node waiting."""
    start, head = time.monotonic(), node.first_node.get("join")
    patience = Patience(options.timeout)
    if head:
        say(f"{JOINING} {join_address(*head)}.")
    while not node.address:
        waited = time.monotonic() - start
        if not node.is_running or patience.has_run_out(node.progress):
            node.stop()
            log = last_log(node)
            if re.search("authenticat|auth token", log, re.IGNORECASE):
                raise ConnectError("The head refused this host's token. Give every host the same ~/.ray/auth_token.")
            raise ConnectError(f"Ray did not start on this host, in {waited:.0f} s. Its last output:\n{log}")
        if head and waited > HEAD_SECONDS and not (node.directory / "joining").exists():
            say(f"{NO_HEAD} This host will join once it does, within an hour; see `tpunb status`.")
            return
        time.sleep(0.05)


def up(options: Options, found: Placement, token: str | None, say: Say) -> LocalCluster:
    """Starts this host's node unless it is running, and returns it. The node may still be waiting for its head."""
    node = LocalCluster.brought_up()
    with node.directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if node.is_running:
            if token and token != node.token_path.read_text():
                raise ConnectError("This host is already up, with another token. Run `tpunb down` first.")
            say(f"This host is already {node.first_node['role']}. `tpunb down` stops it.")
        else:
            plan, plan_role = _describe_node(options, found)
            plan |= {"role": plan_role, "client_port": options.client_port, "grace": options.grace}
            plan["env"]["TPUNB_NODE_VERSION"] = __version__
            host = addresses.parse_address(options.join or found.coordinator_address or "")[0]
            is_head = found.process_id == 0 and not options.join
            if is_head:
                plan |= {"ip": _head_ip(host, HEAD_SECONDS), "port": options.port}
                _check_free(plan["ip"], options.port, "--port")
                _check_free(plan["ip"], options.client_port, "--client-port")
            else:
                port = addresses.parse_address(options.join)[1] if options.join else options.port
                plan |= {"ip": None, "join": (host, port)}
            say(f"This host is {plan_role}, by {found.method or 'your flags'}.")
            node.bring_up(plan, {}, token or _token(is_head, say))
    _wait(node, options, say)
    return node


def connect_lines(node: LocalCluster) -> str:
    """Returns the text that tells the user how to connect a notebook to this cluster."""
    first = node.first_node
    host, port = first.get("join") or (first["ip"], first["port"])
    return (
        f"In a notebook on a host of the cluster, run:\n\n    %tpu_connect {join_address(host, port)}\n\n"
        "From elsewhere, with the token in ~/.ray/auth_token:\n\n"
        f"    %tpu_connect ray://{join_address(host, first['client_port'])}\n"
    )
