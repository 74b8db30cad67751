"""`connect`, and this process's current slice."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tpunb.backends import DEBUG_VARIABLES, check_backend
from tpunb.client import planning
from tpunb.client.display.progress import Progress
from tpunb.client.runs import catalog
from tpunb.client.session.connector import Connector, which_slice
from tpunb.client.session.session import Session
from tpunb.client.slice import Slice
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.options import ConnectOptions
from tpunb.model.units import parse_duration
from tpunb.views.programs.plans import ComparisonView, PlanView
from tpunb.views.status import ConnectionView

_current: tuple[Slice, str | None, ConnectOptions] | None = None


def current() -> Slice:
    """The slice that this process is connected to."""
    if _current is None or _current[0].closed:
        raise ConnectError("Not connected to a slice. Run %tpu_connect, or tpunb.connect(), first.")
    return _current[0]


def current_place() -> tuple[str | None, str] | None:
    """The address and the slice's name, if there is a connection."""
    return (_current[1], _current[0].info.name) if _current and not _current[0].closed else None


def plan(
    type: planning.Types, code: str, mesh: planning.MeshShape = None, variables: Mapping[str, Any] | None = None
) -> PlanView | ComparisonView:
    """Compiles the last line of `code`, a call, where `jax.devices()` are a `type`'s. It needs no connection."""
    session = _current[0]._session if _current and not _current[0].closed else None
    return planning.plan_cell(type, code, mesh, variables or {}, session)


def connect(
    address: str | None = None,
    *,
    simulate: str | None = None,
    accelerator: str | None = None,
    topology: str | None = None,
    slice: str | None = None,
    backend: str | None = None,
    name: str | None = None,
    idle: str | float | None = None,
    takeover: bool = False,
    env: Mapping[str, str] | Iterable[str] | None = None,
    python: str | None = None,
    timeout: str | float | None = None,
    pip: str | Iterable[str] = (),
    num_slices: int | None = None,
    per_chip: bool = False,
    debug: bool = False,
) -> Slice:
    """Reserves a whole slice and starts the framework on it. If that fails, nothing is left running.

    Asking again for the slice that is already connected returns it, with its variables.
    """
    global _current
    chose_backend, backend = backend is not None, backend or ConnectOptions.backend
    check_backend(backend, per_chip)
    packages = (pip,) if isinstance(pip, str) else tuple(pip)
    if odd := [package for package in packages if not package or package.startswith("-")]:
        raise ConnectError(f"--pip takes a package, not {odd[0]!r}. Give pip's options as --env PIP_NAME=VALUE.")
    if num_slices is None:
        num_slices = len(slice.split(",")) if slice else 1
    if not isinstance(num_slices, int) or num_slices < 1:
        raise ConnectError(f"--num-slices must be a whole number from 1 up, not {num_slices!r}.")
    if simulate is not None and (address or accelerator or slice):
        raise ConnectError(
            "--simulate starts a cluster of its own, so it can't go with an address, --accelerator or --slice."
        )
    if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name):
        raise ConnectError(f"{name!r} can't name a connection. Use up to 64 letters, digits, dots and dashes.")
    if idle is not None and name is None:
        raise ConnectError("--idle is for a connection that outlives its kernel. Add --name NAME.")
    wanted = dataclasses.replace(
        which_slice(accelerator if simulate is None else simulate, topology, simulate is not None),
        slice=slice,
        backend=backend,
        chose_backend=chose_backend,
        name=name,
        idle=parse_duration(ConnectOptions.idle if idle is None else idle),
        env=({DEBUG_VARIABLES[backend]: "1"} if debug else {}) | _parse_env(env or {}),
        python=python,
        pip=packages,
        num_slices=num_slices,
        per_chip=per_chip,
        timeout=None if timeout is None else parse_duration(timeout),
    )
    if _current and not _current[0].closed and (kept := _keep(*_current, address, wanted, simulate is not None)):
        if idle is not None:
            kept._session.remote.call("set_idle", wanted.idle)
        return kept
    progress = Progress("Connecting")
    with contextlib.ExitStack() as undo:
        session, address, is_new = Connector(wanted, takeover, progress, undo).attach(
            address, wanted.type if simulate is not None else None
        )
        had = None if is_new else session.remote.call("wanted")
        if is_new := had is None:
            undo.callback(session.close, release=True)
            session.start(wanted, progress)
        else:
            session.resume(progress)
            _check_same_slice(session, had, wanted)
            if idle is not None:
                session.remote.call("set_idle", wanted.idle)
            catalog.adopt(session)
        if session.cluster and name and is_new:
            session.cluster.hand_to(session.controller_pid)
        undo.pop_all()
    tpu = Slice(session)
    _current = tpu, address, had or wanted
    how = "Connected" if is_new else "Reattached"
    progress.finish(ConnectionView(session.info, f"{how} in {time.monotonic() - progress.started:.1f} s"))
    return tpu


def _parse_env(env: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    settings = [f"{key}={value}" for key, value in env.items()] if isinstance(env, Mapping) else list(env)
    for setting in settings:
        if not re.fullmatch(r"[A-Za-z_]\w*=[^\0]*", setting):
            raise ConnectError(f"Can't read {setting!r} as an environment variable. Write --env NAME=VALUE.")
    return dict(setting.split("=", 1) for setting in settings)


def _fits(session: Session, had: ConnectOptions, wanted: ConnectOptions) -> bool:
    info = session.info
    return (
        wanted.generation in (None, info.type.generation.name)
        and (wanted.type is None or wanted.type.name == info.type.name)
        and wanted.topology in (None, info.type.topology_name)
        and wanted.slice in (None, info.name)
        and wanted.env in ({}, had.env)
        and wanted.python in (None, had.python)
        and wanted.pip in ((), had.pip)
        and wanted.num_slices in (1, had.num_slices)
        and (not wanted.chose_backend or (wanted.backend, wanted.per_chip) == (had.backend, had.per_chip))
    )


def _check_same_slice(session: Session, had: ConnectOptions, wanted: ConnectOptions) -> None:
    if not _fits(session, had, wanted):
        raise ConnectError(
            f"The connection {wanted.name!r} already holds {session.info.name} ({session.info.title}), with "
            "other settings. Connect with --name alone and release it, or choose another name."
        )


def _keep(
    tpu: Slice, at: str | None, had: ConnectOptions, address: str | None, wanted: ConnectOptions, sim: bool
) -> Slice | None:
    """The present connection if it is what is wanted, and None if it is dead."""
    session = tpu._session
    try:
        session.check_lease()
    except TpunbError:
        tpu.disconnect()
        return None
    same_place = address in (None, at) and wanted.name in (None, had.name) and (not sim or session.info.simulated)
    # A simulation that was started here never stands in for a slice that has been named.
    named = wanted.generation or wanted.slice or (os.getenv("RAY_ADDRESS") and not wanted.name)
    stands_in = named and not sim and session.info.simulated and session.cluster
    if stands_in or not (same_place and _fits(session, had, wanted)):
        raise ConnectError(
            f"Already connected to {session.info.name} ({session.info.title}), with other settings. To change "
            "them, run %tpu_disconnect first; the variables on the hosts go with the connection."
        )
    session.remote.call("check_hosts")
    Progress("").finish(ConnectionView(session.info, "Still connected, with all variables"))
    return tpu
