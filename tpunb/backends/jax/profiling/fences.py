"""Finds out how far this host's devices have got. This is the backend's `DeviceQueue`.

A fence is an empty program of this host alone, which a device runs in order behind what is queued. A step's own outputs
can't serve: the next step may donate them, and asking about an array while it is donated crashes JAX 0.10.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tpunb.backends.jax import arrays
from tpunb.backends.jax.hooks import launching
from tpunb.backends.jax.hooks.followers import Follower, Stage
from tpunb.model.stacks import Place
from tpunb.process import hooks
from tpunb.process.frames import never_interrupt
from tpunb.process.log import logger

never_interrupt(__file__)
Lane = tuple[Any, ...]  # the devices of a fence
_used: set[Lane] = set()  # the lanes with a launch behind their latest fence
_programs: dict[Lane, Any] = {}


@functools.cache
def install() -> None:
    launching.listen(Stage.QUEUE, _follow, hooks.JAX_FENCES)


def _follow(executable: Any, call: Any) -> Follower | None:
    lane = _lane_of(executable._unloaded_executable.device_list)
    return _Queued(lane) if lane else None


class _Queued(Follower):
    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    def after(self, token: None, outputs: Sequence[Any]) -> None:
        _used.add(self._lane)


def tpunb_fence() -> Any:
    """Profiles leave out the programs of this name."""
    return np.int32(0)


def _lane_of(devices: Sequence[Any]) -> Lane | None:
    """Where a fence runs behind a program on these devices. It is None if none of them is a chip of this host's.

    CPU devices keep an order only among the programs of one device, and among all those of several.
    """
    local = tuple(jax.local_devices())
    if set(devices).isdisjoint(local):
        return None
    return tuple(devices) if len(devices) == 1 else local


def _compile(lane: Lane) -> Any:
    mesh = jax.sharding.Mesh(np.array(lane), ("local",))
    with jax.set_mesh(mesh), jax.disable_jit(False), jax.no_tracing(False):
        lowered = jax.jit(tpunb_fence, out_shardings=jax.NamedSharding(mesh, jax.P())).lower()
        return lowered.compile().runtime_executable()  # whose launches no listener takes for the user's


class _Fence:
    """User code can delete its outputs, which are among `jax.live_arrays()`, but not its token, which can only wait."""

    def __init__(self, program: Any) -> None:
        results = program.execute_sharded([], with_tokens=True)
        self._token, self._is_reached = results.consume_token(), False
        (self._outputs,) = results.disassemble_into_single_device_arrays()

    def is_ready(self) -> bool:
        return self._is_reached or all(map(arrays.readiness, self._outputs))

    def wait(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # the user's code meets that error by itself
            self._token.block_until_ready()
        self._is_reached = True


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    """No error of a fence reaches the user's loop. If the device refused it, as a full one does, the next may work."""
    try:
        yield
    except Exception as error:
        if isinstance(error, jax.errors.JaxRuntimeError) or "RESOURCE_EXHAUSTED" in str(error):
            logger.warning("Can't launch a fence: %r", error)
        else:
            hooks.JAX_FENCES.fail(error)


def prepare() -> None:
    if not _programs and hooks.JAX_FENCES.install_once():
        local = tuple(jax.local_devices())
        with _harmless():
            _programs.update({lane: _compile(lane) for lane in {local, *zip(local)}})


def fence() -> list[_Fence] | None:
    if _programs and hooks.JAX_FENCES.is_on and hooks.JAX_LAUNCH.is_on:
        with _harmless():
            fences = []
            while _used:
                fences.append(_Fence(_programs[_used.pop()]))
            return fences
    return None


def wait_for_each_device() -> None:
    for lane, program in _programs.items():
        if len(lane) == 1:
            with _harmless():
                _Fence(program).wait()


def is_awaited_at(place: Place) -> bool:
    """JAX waits in `_value` to read an array. `block_until_ready` may be a native call, which has no frame."""
    is_launching = place.function == "__call__" and place.file.endswith("/pxla.py")  # on a CPU, with a callback
    return is_launching or (not place.is_user and place.function == "_value") or "block_until_ready(" in place.source
