"""Decides which cluster to use, and reaches its controller."""

from __future__ import annotations

import contextlib
import os

from tpunb.client.progress import Progress
from tpunb.client.remote import Gateway, Remote
from tpunb.client.session import Session
from tpunb.cluster import detect
from tpunb.cluster.local import LOOPBACK_SETTINGS, LocalCluster
from tpunb.cluster.simulate import DEFAULT_TYPE
from tpunb.cluster.simulate import simulate as start_simulated
from tpunb.records.errors import ConnectError
from tpunb.records.generations import SliceType, parse_generation, parse_type
from tpunb.records.requests import Wanted

ATTACH_SECONDS = 30.0
LOCAL_START_SECONDS = 180.0


def which_slice(type_name: str | None, topology: str | None, needs_size: bool) -> Wanted:
    if type_name is None:
        return Wanted(topology=topology and topology.lower())
    generation, number = parse_generation(type_name)
    if number is None and topology is None and not needs_size:
        return Wanted(generation.name)
    kind = parse_type(type_name, topology)
    return Wanted(generation.name, kind, topology and kind.topology_name)


class Attempt:
    """Everything that it starts is registered with `undo`."""

    def __init__(self, wanted: Wanted, takeover: bool, progress: Progress, undo: contextlib.ExitStack) -> None:
        self._wanted, self._takeover, self._progress, self._undo = wanted, takeover, progress, undo

    def attach(self, address: str | None, simulated: SliceType | None) -> tuple[Session, str, bool]:
        wanted = self._wanted
        if wanted.name and not address:
            for cluster in LocalCluster.running():
                if cluster.name == wanted.name:
                    return self._to_local(cluster, started_here=False)
        if simulated:
            return self._to_local(self._simulate(simulated))
        if (address := address or os.getenv("RAY_ADDRESS")) == "auto" and not (address := detect.running_ray()):
            raise ConnectError("The address is 'auto', but no Ray cluster is running here. Give HOST:PORT.")
        if address:
            attached = self._to_address(address, only_with_tpus=False)
            assert attached
            return attached
        if (address := detect.running_ray()) and (attached := self._to_address(address, only_with_tpus=True)):
            return attached
        if chips := detect.count_chips():
            nodes = detect.own_nodes(detect.own_slice(), chips)
            return self._to_local(LocalCluster.start(nodes, {}, wanted.name))
        if wanted.generation or wanted.slice or wanted.topology:
            asked = wanted.slice or (wanted.type.name if wanted.type else wanted.generation or wanted.topology)
            raise ConnectError(
                f"Found no {asked}: this machine has no TPU, and no Ray cluster with TPUs is running on it. "
                "Give the cluster's address, or simulate a slice with --simulate TYPE."
            )
        return self._to_local(self._simulate(parse_type(DEFAULT_TYPE)))

    def _simulate(self, kind: SliceType) -> LocalCluster:
        self._progress.title = f"Starting a simulated {kind.name}"
        return start_simulated(kind, self._wanted.name)

    def _to_local(self, cluster: LocalCluster, started_here: bool = True) -> tuple[Session, str, bool]:
        if started_here:
            self._undo.callback(cluster.stop)
            self._progress.stage("Starting Ray on this machine")
        gateway = self._start_gateway(cluster.driver_environment())  # it imports Ray meanwhile
        address = cluster.address or cluster.wait(self._wanted.timeout or LOCAL_START_SECONDS)
        attached = self._join(gateway, address, cluster, only_with_tpus=False)
        assert attached
        return attached

    def _to_address(self, address: str, only_with_tpus: bool) -> tuple[Session, str, bool] | None:
        host, port = detect.parse_address(address)
        self._progress.stage("Attaching to Ray", address)
        detect.check_reachable(address)
        env = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        if detect.is_loopback(host):
            env |= LOOPBACK_SETTINGS
            for cluster in LocalCluster.running():  # one from `tpunb simulate` brings its own token
                if cluster.address == f"127.0.0.1:{port}":
                    tokens = {k: env[k] for k in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH") if k in env}
                    env = cluster.driver_environment() | tokens
        scheme = "ray://" if address.startswith("ray://") else ""
        full = f"{scheme}[{host}]:{port}" if ":" in host else f"{scheme}{host}:{port}"
        attached = self._join(self._start_gateway(env), full, None, only_with_tpus)
        return attached and (attached[0], address, attached[2])

    def _start_gateway(self, env: dict[str, str]) -> Gateway:
        gateway = Gateway(env)
        self._undo.callback(gateway.close)
        return gateway

    def _join(
        self, gateway: Gateway, address: str, cluster: LocalCluster | None, only_with_tpus: bool
    ) -> tuple[Session, str, bool] | None:
        self._progress.stage("Attaching to Ray", address)
        answer = gateway.join(address, self._wanted.name, only_with_tpus, self._wanted.timeout or ATTACH_SECONDS)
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
