"""Installs the hooks, and proves on this host's own device that they see a launch and can refuse it.

This module is the backend's `Launches`.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any, cast

import jax
import numpy as np

from tpunb.backends.jax import arrays
from tpunb.backends.jax.guard import dispatch, failures, locations, orbax, stamps, threads, waits
from tpunb.backends.jax.guard.programs import FINGERPRINTS_MUST_MATCH, Programs
from tpunb.guard.guard import Guard, Held
from tpunb.guard.origins import Kind, Maker, Origin
from tpunb.guard.votes import Group, Program
from tpunb.process.log import logger
from tpunb.process.patches import Patches


def is_launching(frame: FrameType) -> bool:
    return dispatch.is_launching(frame)


def origin(leaf: Any) -> tuple[Group, Origin] | None:
    array = stamps.plain_array(leaf)
    if not stamps.spans_hosts(array) or array.is_deleted():
        return None
    return stamps.holders(array), stamps.origin_of(array)


def origins(value: Any, quickly: bool) -> Held:
    leaves = arrays.leaves(value, skim=quickly)
    if quickly:
        leaves = [(path, leaf) for path, leaf in leaves if stamps.known_origin(leaf)]
    held: Held = {}
    for path, leaf in sorted(leaves, key=lambda pair: pair[0]):
        if found := origin(leaf):
            held.setdefault(found[0], {})[path] = found[1]
    return held


def install(guard: Guard) -> str | None:
    """Returns a warning if the guard is slower than it should be, or off."""
    unguarded = (
        f"The guard can't hook JAX {jax.__version__}, so cells run unguarded and hosts that diverge "
        "will hang. Upgrade tpunb, or use an older JAX."
    )
    patches = Patches()
    try:
        programs = Programs(patches)
        hooks = dispatch.Dispatch(guard, programs, stamps.Builders(guard, patches), patches)
        failures.install(patches)
        threads.install(patches)
        waits.install(guard, patches)
        orbax.install(lambda value: guard.check("Orbax's save", "state", origins(value, quickly=False)), patches)
    except (ImportError, AttributeError):
        logger.exception("Can't install the guard's hooks.")
        patches.undo()
        return unguarded
    if FINGERPRINTS_MUST_MATCH:
        locations.make_alike(patches, in_programs=locations.are_in_fingerprints())
    if _works(hooks, programs):
        return None
    hooks.keep_fast_path = False
    if _works(hooks, programs):
        return f"On JAX {jax.__version__} the guard takes its slower hook, whose cost grows with a call's arrays."
    patches.undo()
    jax.clear_caches()
    return unguarded


class _Refused(Exception):
    pass


class _TrialGuard:
    """Stands in for the guard during the self-test. It names each launch by its number, and refuses the fourth."""

    def __init__(self) -> None:
        self.programs: list[Program] = []
        self.argument_names: list[list[int]] = []

    def before_launch(self, program: Program, arguments: Sequence[Origin], caller: FrameType | None) -> Maker:
        self.programs.append(program)
        self.argument_names.append([maker.name for maker, _ in arguments])
        if len(self.programs) == 4:
            raise _Refused
        return Maker(Kind.COMPUTED, program.what, name=len(self.programs))

    def after_launch(self) -> None:
        pass


def _works(hooks: dispatch.Dispatch, programs: Programs) -> bool:
    trial = _TrialGuard()
    real, hooks.guard, programs.treat_local_as_spanning = hooks.guard, cast(Guard, trial), True
    try:
        double = jax.jit(lambda x: x + x, donate_argnums=0)
        x = jax.device_put(np.ones(2, np.float32), jax.local_devices()[0])
        for _ in range(4):
            x = double(x)
    except _Refused:
        saw_each_output = trial.argument_names == [[0], [1], [2], [3]] and len(set(trial.programs)) == 1
        return saw_each_output and not x.is_deleted() and np.asarray(x).tolist() == [8, 8]
    except Exception:
        logger.exception("The guard's hooks failed their self-test.")
        return False
    finally:
        hooks.guard, programs.treat_local_as_spanning = real, False
    return False
