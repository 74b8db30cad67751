"""Decides which cluster to use, and attaches to a slice on it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterable, Mapping

from tpunb.backends import check_backend
from tpunb.client.progress import Progress
from tpunb.client.remote import Gateway, Remote
from tpunb.client.session import Session
from tpunb.client.slice import Slice
from tpunb.cluster import detect
from tpunb.cluster.local import LOOPBACK_SETTINGS, LocalCluster
from tpunb.cluster.simulate import DEFAULT_TYPE
from tpunb.cluster.simulate import simulate as start_simulated
from tpunb.records.errors import ConnectError, TpunbError
from tpunb.records.generations import SliceType, parse_generation, parse_type
from tpunb.records.requests import Wanted
from tpunb.records.units import parse_duration
from tpunb.views.status import ConnectionView

ATTACH_SECONDS = 30.0
LOCAL_START_SECONDS = 180.0
_current: tuple[Slice, str | None, Wanted] | None = None


def current() -> Slice:
    """The slice that this process is connected to."""
    if _current is None or _current[0].closed:
        raise ConnectError("Not connected to a slice. Run %tpu_connect, or tpunb.connect(), first.")
    return _current[0]


def connect(
    address: str | None = None,
    *,
    simulate: str | None = None,
    accelerator: str | None = None,
    topology: str | None = None,
    slice: str | None = None,
    backend: str = "jax",
    name: str | None = None,
    idle: str | float | None = None,
    takeover: bool = False,
    env: Mapping[str, str] | Iterable[str] | None = None,
    python: str | None = None,
    timeout: str | float | None = None,
) -> Slice:
    """Reserves a whole slice and starts the framework on it. If that fails, nothing is left running.

    Asking again for the slice that is already connected returns it, with its variables.
    """
    global _current
    check_backend(backend)
    if simulate is not None and (address or accelerator or slice):
        raise ConnectError(
            "--simulate starts a cluster of its own, so it can't go with an address, --accelerator or --slice."
        )
    if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name):
        raise ConnectError(f"{name!r} can't name a connection. Use up to 64 letters, digits, dots and dashes.")
    if idle is not None and name is None:
        raise ConnectError("--idle is for a connection that outlives its kernel. Add --name NAME.")
    wanted = dataclasses.replace(
        _which_slice(accelerator if simulate is None else simulate, topology, simulate is not None),
        slice=slice,
        backend=backend,
        name=name,
        idle=parse_duration(Wanted.idle if idle is None else idle),
        env=_parse_env(env or {}),
        python=python,
        timeout=None if timeout is None else parse_duration(timeout),
    )
    if _current and not _current[0].closed and (kept := _keep(*_current, address, wanted, simulate is not None)):
        return kept
    progress = Progress("Connecting")
    with contextlib.ExitStack() as undo:
        session, address, is_new = _Attempt(wanted, takeover, progress, undo).attach(
            address, wanted.type if simulate is not None else None
        )
        if is_new:
            session.start(wanted, progress)
        else:
            session.resume(progress)
            _check_same_slice(session, wanted)
        if session.cluster and name and is_new:
            session.cluster.hand_to(session.controller_pid)
        undo.pop_all()
    tpu = Slice(session)
    _current = tpu, address, wanted
    how = "Connected" if is_new else "Reattached"
    progress.finish(ConnectionView(session.info, f"{how} in {time.monotonic() - progress.started:.1f} s"))
    return tpu


def _which_slice(type_name: str | None, topology: str | None, needs_size: bool) -> Wanted:
    if type_name is None:
        return Wanted(topology=topology and topology.lower())
    generation, number = parse_generation(type_name)
    if number is None and topology is None and not needs_size:
        return Wanted(generation.name)
    kind = parse_type(type_name, topology)
    return Wanted(generation.name, kind, topology and kind.topology_name)


def _parse_env(env: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    settings = [f"{key}={value}" for key, value in env.items()] if isinstance(env, Mapping) else list(env)
    for setting in settings:
        if not re.fullmatch(r"[A-Za-z_]\w*=[^\0]*", setting):
            raise ConnectError(f"Can't read {setting!r} as an environment variable. Write --env NAME=VALUE.")
    return dict(setting.split("=", 1) for setting in settings)


def _fits(session: Session, wanted: Wanted) -> bool:
    info = session.info
    return (
        wanted.generation in (None, info.type.generation.name)
        and (wanted.type is None or wanted.type.name == info.type.name)
        and wanted.topology in (None, info.type.topology_name)
        and wanted.slice in (None, info.name)
    )


def _check_same_slice(session: Session, wanted: Wanted) -> None:
    if not _fits(session, wanted):
        raise ConnectError(
            f"The connection {wanted.name!r} already holds {session.info.name} ({session.info.title}). "
            "Connect with --name alone and release it, or choose another name."
        )


def _keep(tpu: Slice, at: str | None, had: Wanted, address: str | None, wanted: Wanted, sim: bool) -> Slice | None:
    """The present connection if it is what is wanted, and None if it is dead."""
    session = tpu._session
    try:
        session.check_lease()
    except TpunbError:
        tpu.disconnect()
        return None
    same_start = (not wanted.env or wanted.env == had.env) and wanted.python in (None, had.python)
    same_place = address in (None, at) and wanted.name in (None, had.name) and (not sim or session.info.simulated)
    if not (same_start and same_place and _fits(session, wanted)):
        raise ConnectError(
            f"Already connected to {session.info.name} ({session.info.title}), with other settings. To change "
            "them, run %tpu_disconnect first; the variables on the hosts go with the connection."
        )
    Progress("").finish(ConnectionView(session.info, "Still connected, with all variables"))
    return tpu


class _Attempt:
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
