"""`connect`, and this process's current slice."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tpunb.backends.specs import find_backend
from tpunb.client.display import frontend
from tpunb.client.display.progress import Progress
from tpunb.client.programs import plans
from tpunb.client.runs import catalog, paused_cells
from tpunb.client.session.connect_line import connect_line
from tpunb.client.session.connector import Connector, OtherVersionError, which_slice
from tpunb.client.session.session import Session
from tpunb.client.slice import Slice
from tpunb.client.sync import syncing
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.options import ConnectOptions
from tpunb.model.units import format_bytes, parse_bytes, parse_duration
from tpunb.process.log import logger
from tpunb.protocol.notebook import CheckHosts, CheckLease, ReadOptions, SetIdleLimit
from tpunb.protocol.outcomes import WHILE_PAUSED
from tpunb.views.live import page
from tpunb.views.programs.plan import PlanView
from tpunb.views.programs.plans import ComparisonView, SearchView
from tpunb.views.status import ConnectionView


@dataclasses.dataclass(frozen=True)
class Connection:
    tpu: Slice
    address: str  # the address of the Ray cluster
    options: ConnectOptions  # the options that the slice was started with


_LEAST_HBM = 64 * 1024
_latest: Connection | None = None
_refused: OtherVersionError | None = None  # set if the latest attempt to connect ended with this error


def current_connection() -> Connection | None:
    return _latest if _latest and not _latest.tpu.closed else None


def take_refused() -> OtherVersionError | None:
    """The error of the latest attempt to connect, if it met another version of tpunb. It is given only once."""
    global _refused
    error, _refused = _refused, None
    return error


def current() -> Slice:
    """Gives the slice that this process is connected to, as the magics use it.

    Returns:
        The slice from the latest `%tpu_connect` or `tpunb.connect`.

    Raises:
        ConnectError: There is no connection.

    Example:
        tpu = tpunb.current()
    """
    if (connection := current_connection()) is None:
        raise ConnectError("Not connected to a slice. Run %tpu_connect, or tpunb.connect(), first.")
    return connection.tpu


def plan(
    type: plans.Types,
    code: str,
    mesh: plans.MeshShape = None,
    variables: Mapping[str, Any] | None = None,
    *,
    tokens_per_step: float | None = None,
) -> PlanView | ComparisonView | SearchView:
    """Compiles a call for a slice that you don't have, to see whether it fits. It needs no connection.

    Args:
        type: A slice type such as `"v5p-128"`, or several to compare, as a list or separated by commas.
        code: Python whose last line is the call. While it runs, `jax.devices()` are the devices of that slice.
        mesh: The sizes of a mesh's axes, such as `"data=-1,model=4"`, where -1 takes the devices that are left. The
            code gets that mesh as the variable `mesh`. With several sizes of -1, every way to share them is tried.
        variables: Values that the code may use, by name.
        tokens_per_step: The tokens in one step, to show tokens per second and MFU.

    Returns:
        The plan; or, for several types, a comparison of their plans; or, for a search, the plans in their ranks.

    Raises:
        TpunbError: The mesh doesn't fit the slice, or the compiler refuses the call.
        RemoteError: The code raised an exception.

    Example:
        tpunb.plan("v6e-16", "import jax\\njax.numpy.sum(jax.ShapeDtypeStruct((1024, 1024), 'float32'))").fits
    """
    connection = current_connection()
    return plans.plan_cell(
        type, code, mesh, variables or {}, connection.tpu._session if connection else None, tokens_per_step
    )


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
    separate_disks: bool = False,
    hbm: str | int | None = None,
) -> Slice:
    """Reserves a whole slice, and starts the framework on all of its hosts.

    If that fails, nothing is left running. Asking again for the slice that is already connected returns it, with its
    variables.

    Args:
        address: The Ray cluster, as `HOST:6379`, or as `ray://HOST:10001` from outside its network. Without one, tpunb
            tries `RAY_ADDRESS`, a Ray cluster on this machine, this machine's own chips, and last a simulation.
        simulate: A slice type to simulate with CPU devices on this machine, such as `"v6e-16"`.
        accelerator: Take only a slice of this type or generation, such as `"v5p-32"` or `"v5p"`.
        topology: Take only a slice of this shape, such as `"4x4"`.
        slice: Take only the slice of this name, or the slices of these names, separated by commas.
        backend: The framework to start: `"jax"` or `"torch_xla"`. With None a new connection starts JAX, and one that
            exists keeps its own.
        name: Makes the connection outlive this process. Connecting with the same name comes back to it.
        idle: How long a named connection may go unused before it is released, in seconds or as text such as `"30m"`.
            With None it is one hour.
        takeover: Whether to take a named connection from another notebook that holds it.
        env: Environment variables for the workers, as a dict or as a list of `"NAME=VALUE"`.
        python: The interpreter that the workers run. With None it is the one that runs Ray there.
        timeout: How long each stage of connecting may go without progress, in seconds or as text such as `"10m"`.
        pip: Packages to install for the workers, in an environment of their own.
        num_slices: How many slices of one type to join. With None it is one, or as many as `slice` names.
        per_chip: With torch_xla, whether to start one process per chip in place of SPMD.
        debug: Whether the framework should say why it compiles.
        separate_disks: With `simulate`, whether each host works in an empty directory of its own, as real hosts do.
        hbm: The memory of each simulated device, in bytes or as text such as `"64MiB"`. With None it is what programs
            can use of the real chip's. It needs JAX.

    Returns:
        The connected slice, which `tpunb.current()` also gives from now on.

    Raises:
        ConnectError: No slice could be found, reserved or started, or this process is connected to a different one.

    Example:
        with tpunb.connect(simulate="v6e-16") as tpu:
            tpu.run("import jax; print(jax.process_index())")
    """
    global _latest, _refused
    spec = find_backend(backend or ConnectOptions.backend, per_chip)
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
    if separate_disks and simulate is None:
        raise ConnectError("--separate-disks is for a simulation, as real hosts have them anyway. Add --simulate TYPE.")
    if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name):
        raise ConnectError(f"{name!r} can't name a connection. Use up to 64 letters, digits, dots and dashes.")
    if idle is not None and name is None:
        raise ConnectError("--idle is for a connection that outlives its kernel. Add --name NAME.")
    options = dataclasses.replace(
        which_slice(accelerator if simulate is None else simulate, topology, simulate is not None),
        slice=slice,
        backend=spec.name,
        chose_backend=backend is not None,
        name=name,
        idle=parse_duration(ConnectOptions.idle if idle is None else idle),
        env=({spec.debug_variable: "1"} if debug else {}) | _parse_env(env or {}),
        python=python,
        pip=packages,
        num_slices=num_slices,
        per_chip=per_chip,
        separate_disks=separate_disks,
        hbm=None if hbm is None else _parse_hbm(hbm, spec.name),
        timeout=None if timeout is None else parse_duration(timeout),
    )
    _refused, present = None, current_connection()
    try:
        if not (present and _keep(present, address, options, simulate is not None)):
            present = _latest = _connect(address, options, simulate is not None, takeover)
    except TpunbError as error:
        logger.warning("Can't connect: %s", error)
        _refused = error if isinstance(error, OtherVersionError) else None
        raise
    if idle is not None:
        present.tpu._session.remote.call(SetIdleLimit(options.idle))
    return present.tpu


def _connect(address: str | None, options: ConnectOptions, simulate: bool, takeover: bool) -> Connection:
    progress = Progress("Connecting")
    with contextlib.ExitStack() as undo:
        attached = Connector(options, takeover, progress, undo).attach(address, options.type if simulate else None)
        session = attached.session
        earlier = None if attached.is_new else session.remote.call(ReadOptions())
        if earlier is None:
            undo.callback(session.close, release=True)
            session.start(options, progress)
            if session.cluster and options.name:
                session.cluster.hand_to(session.controller_pid)
        else:
            session.resume(progress)
            _check_same_slice(session, earlier, options)
            catalog.adopt(session)
        undo.pop_all()
    event = f"{'Reattached' if earlier else 'Connected'} in {time.monotonic() - progress.started:.1f} s"
    logger.info("%s to %s (%s) at %s.", event, session.info.name, session.info.title, attached.address)
    progress.finish(ConnectionView(session.info, event))
    if page.is_watching():
        page.current()  # now, so that the first view doesn't wait for the widget libraries
    session.connect_line = connect_line(session.info, address, earlier or options, bool(session.cluster))
    if earlier:
        syncing.resume(session)
        if run := catalog.going():
            frontend.write("stdout", f"The run {run.name!r} is still {run.state}. %tpu_watch shows it.\n")
        if paused_cells.find(session):
            frontend.write("stderr", f"A cell is still paused at a breakpoint. {WHILE_PAUSED}\n")
    return Connection(Slice(session), attached.address, earlier or options)


def _parse_env(env: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    settings = [f"{key}={value}" for key, value in env.items()] if isinstance(env, Mapping) else list(env)
    for setting in settings:
        if not re.fullmatch(r"[A-Za-z_]\w*=[^\0]*", setting):
            raise ConnectError(f"Can't read {setting!r} as an environment variable. Write --env NAME=VALUE.")
    return dict(setting.split("=", 1) for setting in settings)


def _parse_hbm(hbm: str | int, backend: str) -> int:
    if backend != ConnectOptions.backend:
        raise ConnectError(f"--hbm needs JAX: simulated devices have no limit under {backend}. Leave it out.")
    try:
        size = parse_bytes(hbm)
    except TpunbError as error:
        raise ConnectError(str(error)) from None
    if size < _LEAST_HBM:
        raise ConnectError(
            f"--hbm {hbm} is {format_bytes(size)}, and a device needs at least {format_bytes(_LEAST_HBM)}. "
            "Give a size with its unit, such as 64MiB or 16GiB."
        )
    return size


def _fits(session: Session, had: ConnectOptions, options: ConnectOptions) -> bool:
    """Whether a slice that was started with the options `had` is one that `options` allow."""
    info = session.info
    return (
        options.generation in (None, info.type.generation.name)
        and (options.type is None or options.type.name == info.type.name)
        and options.topology in (None, info.type.topology_name)
        and options.slice in (None, info.name)
        and options.env in ({}, had.env)
        and options.python in (None, had.python)
        and options.pip in ((), had.pip)
        and options.separate_disks in (False, had.separate_disks)
        and options.hbm in (None, had.hbm)
        and options.num_slices in (1, had.num_slices)
        and (not options.chose_backend or (options.backend, options.per_chip) == (had.backend, had.per_chip))
    )


def _check_same_slice(session: Session, had: ConnectOptions, options: ConnectOptions) -> None:
    if not _fits(session, had, options):
        raise ConnectError(
            f"The connection {options.name!r} already holds {session.info.name} ({session.info.title}), with "
            "other settings. Connect with --name alone and release it, or choose another name."
        )


def _keep(present: Connection, address: str | None, options: ConnectOptions, simulate: bool) -> bool:
    """Returns True if the present connection is what is asked for, and False if it is dead. Otherwise it raises."""
    session = present.tpu._session
    try:
        session.remote.call(CheckLease())
    except TpunbError:
        present.tpu.disconnect()
        return False
    is_same_cluster = address in (None, present.address) and (session.info.simulated or not simulate)
    is_same_name = options.name in (None, present.options.name)
    # A simulation that was started here never stands in for a slice that has been asked for.
    asks_for_slice = options.generation or options.slice or (os.getenv("RAY_ADDRESS") and not options.name)
    would_stand_in = asks_for_slice and not simulate and session.info.simulated and session.cluster
    if would_stand_in or not (is_same_cluster and is_same_name and _fits(session, present.options, options)):
        raise ConnectError(
            f"Already connected to {session.info.name} ({session.info.title}), with other settings. To change "
            "them, run %tpu_disconnect first; the variables on the hosts go with the connection."
        )
    session.remote.call(CheckHosts())
    Progress("").finish(ConnectionView(session.info, "Still connected, with all variables"))
    return True
