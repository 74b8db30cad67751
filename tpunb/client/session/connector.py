"""Decides which cluster to use, and reaches its controller."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TypeVar

from tpunb.client.display.progress import Progress
from tpunb.client.session.follow import interrupts_deferred
from tpunb.client.session.gateway import Gateway
from tpunb.client.session.remote import Remote
from tpunb.client.session.session import Session
from tpunb.cluster import addresses, tokens
from tpunb.cluster.detect import machine
from tpunb.cluster.launch import up
from tpunb.cluster.launch.simulate import DEFAULT_TYPE
from tpunb.cluster.launch.simulate import simulate as start_simulated
from tpunb.cluster.local.local_cluster import LOOPBACK_SETTINGS, LocalCluster
from tpunb.cluster.local.running import running_ray
from tpunb.model.errors import ConnectError
from tpunb.model.generations import SliceType, parse_generation, parse_type
from tpunb.model.hosts import join_address
from tpunb.model.options import START_SECONDS, ConnectOptions
from tpunb.process.source import build
from tpunb.protocol.gateway import JoinCluster, NoTpus, OtherVersion
from tpunb.protocol.requests import new_id
from tpunb.transport.messages import Call

ATTACH_SECONDS = 30.0
_STARTING, _ATTACHING = "Starting Ray on this machine", "Attaching to Ray"
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Attached:
    session: Session
    address: str  # the address of the Ray cluster
    is_new: bool  # whether the controller was made just now


class OtherVersionError(ConnectError):
    """A named connection was started by another version of tpunb. `release` ends that connection."""

    def __init__(self, name: str, theirs: str, release: Callable[[], None]) -> None:
        super().__init__(
            f"The connection {name!r} was started by {theirs}, and this notebook has {build()}. The two can't work "
            "together. The connection and its variables are untouched: to use them, go back to that version. To end it "
            "and free its slice, run %tpu_disconnect --release now, or call this error's release()."
        )
        self.name, self.release = name, release


def which_slice(type_name: str | None, topology: str | None, needs_size: bool) -> ConnectOptions:
    """Options that ask for a slice of this type, or only of this generation unless `needs_size`."""
    if type_name is None:
        return ConnectOptions(topology=topology and topology.lower())
    generation, number = parse_generation(type_name)
    if number is None and topology is None and not needs_size:
        return ConnectOptions(generation.name)
    kind = parse_type(type_name, topology)
    return ConnectOptions(generation.name, kind, topology and kind.topology_name)


class Connector:
    """One attempt to reach a controller. Everything that it starts is registered with `undo`."""

    def __init__(self, options: ConnectOptions, takeover: bool, progress: Progress, undo: contextlib.ExitStack) -> None:
        self._options, self._takeover, self._progress, self._undo = options, takeover, progress, undo

    def attach(self, address: str | None, simulated: SliceType | None) -> Attached:
        """Takes the first of these: the given address, a running Ray with TPUs, this machine's chips, a simulation."""
        options = self._options
        if options.name and not address:
            for cluster in LocalCluster.running():
                if cluster.name == options.name:
                    return self._to_local(cluster)
        if simulated:
            return self._simulate(simulated)
        address = address or os.getenv("RAY_ADDRESS")
        if address == "auto":
            address = running_ray()
            if address is None:
                raise ConnectError("The address is 'auto', but no Ray cluster is running here. Give HOST:PORT.")
        if address:
            attached = self._to_address(address, only_with_tpus=False)
            assert attached
            return attached
        running = running_ray()
        if running and (attached := self._to_address(running, only_with_tpus=True)):
            return attached
        if machine.chip_paths():
            return self._on_own_chips()
        if options.generation or options.slice or options.topology:
            asked = options.slice or (options.type.name if options.type else options.generation or options.topology)
            raise ConnectError(
                f"Found no {asked}: this machine has no TPU, and no Ray cluster with TPUs is running on it. "
                "Give the cluster's address, or simulate a slice with --simulate TYPE."
            )
        return self._simulate(parse_type(DEFAULT_TYPE))

    def _on_own_chips(self) -> Attached:
        place = machine.own_place("local", 0)
        if place.type.hosts > 1:
            raise ConnectError(
                f"This machine is one of the {place.type.hosts} hosts of a {place.type.name}, and no Ray cluster is "
                "running on it. Run `tpunb up` on every host, or `tpunb up --gcloud NAME --zone ZONE` once; then "
                "connect again."
            )
        return self._start_local(functools.partial(LocalCluster.start, [up.hardware_node(place)], {}))

    def _simulate(self, kind: SliceType) -> Attached:
        self._progress.title = f"Starting a simulated {kind.name}"
        types = [kind] * self._options.num_slices
        return self._start_local(functools.partial(start_simulated, types, separate_disks=self._options.separate_disks))

    def _start_local(self, start: Callable[[str | None], LocalCluster]) -> Attached:
        with interrupts_deferred():
            cluster = start(self._options.name)
            self._undo.callback(cluster.stop)
        self._progress.stage(_STARTING)
        return self._to_local(cluster)

    def _to_local(self, cluster: LocalCluster) -> Attached:
        gateway = self._start_gateway(cluster.driver_environment())  # it imports Ray meanwhile
        tell = functools.partial(self._progress.stage, _STARTING)
        if not (address := cluster.address):
            address = cluster.wait(self._options.timeout or START_SECONDS, tell)
            tell("")
        attached = self._join(gateway, address, cluster, only_with_tpus=False)
        assert attached
        return attached

    def _to_address(self, address: str, only_with_tpus: bool) -> Attached | None:
        host, port = addresses.parse_address(address)
        self._progress.stage(_ATTACHING, address)
        addresses.check_reachable(address)
        env = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        env |= {"RAY_AUTH_MODE": "token"} if "RAY_AUTH_MODE" not in env and tokens.find() else {}
        env |= LOOPBACK_SETTINGS if addresses.is_loopback(host) else {}
        for cluster in LocalCluster.running():  # one from `tpunb simulate` or `tpunb up` brings its own token
            ip, own_port = addresses.parse_address(cluster.address or "")
            if addresses.route_to(host)[0] == ip and port in (own_port, cluster.first_node.get("client_port")):
                given = {name: env[name] for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH") if name in env}
                env = cluster.driver_environment() | given
        scheme = "ray://" if address.startswith("ray://") else ""
        attached = self._join(self._start_gateway(env), scheme + join_address(host, port), None, only_with_tpus)
        return attached and dataclasses.replace(attached, address=address)

    def _start_gateway(self, env: dict[str, str]) -> Gateway:
        with interrupts_deferred():
            gateway = Gateway(env)
            self._undo.callback(gateway.close)
        return gateway

    def _join(
        self, gateway: Gateway, address: str, cluster: LocalCluster | None, only_with_tpus: bool
    ) -> Attached | None:
        # A cluster that was started here is known to be Ray, so it can only be slow.
        seconds = self._options.timeout or (START_SECONDS if cluster else ATTACH_SECONDS)
        tell = functools.partial(self._progress.stage, _ATTACHING)
        name = self._options.name
        order = JoinCluster(address, name or f"(unnamed) {new_id()}", name is not None, only_with_tpus)
        found = gateway.join(order, seconds, tell)
        tell(address)
        if isinstance(found, NoTpus):
            gateway.close()
            return None
        if isinstance(found, OtherVersion):
            raise OtherVersionError(order.name, found.description, lambda: _release(gateway.env, order, cluster))
        contact = found.contact
        try:
            remote = Remote(lambda target: gateway.dial(target, contact.identity), contact.address, self._takeover)
        except OSError as error:
            raise ConnectError(
                f"Ray answers at {address}, but its head node's port {contact.address[1]} doesn't ({error}). "
                "From outside the cluster's network, use ray://HOST:10001."
            ) from None
        session = Session(remote, contact.pid, cluster, gateway.close)
        self._undo.callback(session.close, release=found.is_new)
        return Attached(session, address, found.is_new)


def _release(env: dict[str, str], order: JoinCluster, cluster: LocalCluster | None) -> None:
    """Ends a connection through Ray alone. Its hosts' processes and its reservation end with its controller."""
    with contextlib.closing(Gateway(env)) as gateway:
        found = gateway.join(dataclasses.replace(order, may_create=False), ATTACH_SECONDS, tell=lambda _: None)
        if not isinstance(found, OtherVersion):
            raise ConnectError(f"The connection {order.name!r} has been replaced meanwhile. Run %tpu_connect again.")
        gateway.kill_controller()
    if cluster:
        cluster.stop()


def ask_cluster(address: str, call: Call[Result]) -> Result:
    """Puts a question to a controller that is made for it, and that reserves nothing."""
    with contextlib.ExitStack() as undo:
        progress = Progress("Looking at the cluster")
        undo.callback(progress.clear)
        session = Connector(ConnectOptions(), False, progress, undo).attach(address, None).session
        progress.stage("Asking the cluster")
        return session.remote.call(call, patience=120, is_slow=True)
