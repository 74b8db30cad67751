"""Decides which cluster to use, and reaches its controller."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable

from tpunb.client.display.progress import Progress
from tpunb.client.session.follow import interrupts_deferred
from tpunb.client.session.remote import Gateway, Remote
from tpunb.client.session.session import Session
from tpunb.cluster import addresses, tokens
from tpunb.cluster.detect import machine
from tpunb.cluster.launch import up
from tpunb.cluster.launch.local import LOOPBACK_SETTINGS, LocalCluster
from tpunb.cluster.launch.simulate import DEFAULT_TYPE
from tpunb.cluster.launch.simulate import simulate as start_simulated
from tpunb.model.errors import ConnectError
from tpunb.model.generations import SliceType, parse_generation, parse_type
from tpunb.model.hosts import join_address
from tpunb.model.options import START_SECONDS, ConnectOptions

ATTACH_SECONDS = 30.0
_STARTING, _ATTACHING = "Starting Ray on this machine", "Attaching to Ray"


def which_slice(type_name: str | None, topology: str | None, needs_size: bool) -> ConnectOptions:
    if type_name is None:
        return ConnectOptions(topology=topology and topology.lower())
    generation, number = parse_generation(type_name)
    if number is None and topology is None and not needs_size:
        return ConnectOptions(generation.name)
    kind = parse_type(type_name, topology)
    return ConnectOptions(generation.name, kind, topology and kind.topology_name)


class Connector:
    """Everything that it starts is registered with `undo`."""

    def __init__(self, wanted: ConnectOptions, takeover: bool, progress: Progress, undo: contextlib.ExitStack) -> None:
        self._wanted, self._takeover, self._progress, self._undo = wanted, takeover, progress, undo

    def attach(self, address: str | None, simulated: SliceType | None) -> tuple[Session, str, bool]:
        wanted = self._wanted
        if wanted.name and not address:
            for cluster in LocalCluster.running():
                if cluster.name == wanted.name:
                    return self._to_local(cluster)
        if simulated:
            return self._simulate(simulated)
        if (address := address or os.getenv("RAY_ADDRESS")) == "auto" and not (address := addresses.running_ray()):
            raise ConnectError("The address is 'auto', but no Ray cluster is running here. Give HOST:PORT.")
        if address:
            attached = self._to_address(address, only_with_tpus=False)
            assert attached
            return attached
        if (address := addresses.running_ray()) and (attached := self._to_address(address, only_with_tpus=True)):
            return attached
        if machine.chip_paths():
            return self._on_own_chips()
        if wanted.generation or wanted.slice or wanted.topology:
            asked = wanted.slice or (wanted.type.name if wanted.type else wanted.generation or wanted.topology)
            raise ConnectError(
                f"Found no {asked}: this machine has no TPU, and no Ray cluster with TPUs is running on it. "
                "Give the cluster's address, or simulate a slice with --simulate TYPE."
            )
        return self._simulate(parse_type(DEFAULT_TYPE))

    def _on_own_chips(self) -> tuple[Session, str, bool]:
        place = machine.own_place("local", 0)
        if place.type.hosts > 1:
            raise ConnectError(
                f"This machine is one of the {place.type.hosts} hosts of a {place.type.name}, and no Ray cluster is "
                "running on it. Run `tpunb up` on every host, or `tpunb up --gcloud NAME --zone ZONE` once; then "
                "connect again."
            )
        return self._start_local(functools.partial(LocalCluster.start, [up.hardware_node(place)], {}))

    def _simulate(self, kind: SliceType) -> tuple[Session, str, bool]:
        self._progress.title = f"Starting a simulated {kind.name}"
        return self._start_local(functools.partial(start_simulated, [kind] * self._wanted.num_slices))

    def _start_local(self, start: Callable[[str | None], LocalCluster]) -> tuple[Session, str, bool]:
        with interrupts_deferred():
            self._undo.callback((cluster := start(self._wanted.name)).stop)
        self._progress.stage(_STARTING)
        return self._to_local(cluster)

    def _to_local(self, cluster: LocalCluster) -> tuple[Session, str, bool]:
        gateway = self._start_gateway(cluster.driver_environment())  # it imports Ray meanwhile
        tell = functools.partial(self._progress.stage, _STARTING)
        if not (address := cluster.address):
            address = cluster.wait(self._wanted.timeout or START_SECONDS, tell)
            tell("")
        attached = self._join(gateway, address, cluster, only_with_tpus=False)
        assert attached
        return attached

    def _to_address(self, address: str, only_with_tpus: bool) -> tuple[Session, str, bool] | None:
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
        full = "ray://" * address.startswith("ray://") + join_address(host, port)
        attached = self._join(self._start_gateway(env), full, None, only_with_tpus)
        return attached and (attached[0], address, attached[2])

    def _start_gateway(self, env: dict[str, str]) -> Gateway:
        with interrupts_deferred():
            self._undo.callback((gateway := Gateway(env)).close)
        return gateway

    def _join(
        self, gateway: Gateway, address: str, cluster: LocalCluster | None, only_with_tpus: bool
    ) -> tuple[Session, str, bool] | None:
        # A cluster that was started here is known to be Ray, so it can only be slow.
        seconds = self._wanted.timeout or (START_SECONDS if cluster else ATTACH_SECONDS)
        tell = functools.partial(self._progress.stage, _ATTACHING)
        answer = gateway.join(address, self._wanted.name, only_with_tpus, seconds, tell)
        tell(address)
        if answer is None:
            gateway.close()
            return None
        controller, secret, pid, tunnel, is_new = answer
        try:
            session = Session(Remote(gateway, controller, secret, tunnel, self._takeover), cluster, pid)
        except OSError as error:
            raise ConnectError(
                f"Ray answers at {address}, but its head node's port {controller[1]} doesn't ({error}). "
                "From outside the cluster's network, use ray://HOST:10001."
            ) from None
        self._undo.callback(session.close, release=is_new)
        return session, address, is_new
