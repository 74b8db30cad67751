"""Installs the launch hooks, and proves on this host's own device that they see and can refuse a launch.

This module is the backend's `Launches`.
"""

from __future__ import annotations

from types import FrameType

import jax
import numpy as np

from tpunb.backends.jax import private
from tpunb.backends.jax.private import BeforeLaunch, LaunchHooks
from tpunb.guard.votes import Program
from tpunb.process.log import logger


class _Refused(Exception):
    pass


def is_launching(frame: FrameType) -> bool:
    return private.is_launching(frame)


def install(before_launch: BeforeLaunch) -> str | None:
    """Returns a warning if the guard is slower than it should be, or off."""
    unguarded = (
        f"The guard can't hook JAX {jax.__version__}, so cells run unguarded and hosts that diverge "
        "will hang. Upgrade tpunb, or use an older JAX."
    )
    try:
        hooks = LaunchHooks(before_launch)
    except (ImportError, AttributeError):
        logger.exception("Can't install the launch hooks.")
        return unguarded
    if _works(hooks):
        return None
    hooks.keep_fast_path = False
    if _works(hooks):
        return f"On JAX {jax.__version__} the guard takes its slower hook, whose cost grows with a call's arrays."
    hooks.remove()
    jax.clear_caches()
    return unguarded


def _works(hooks: LaunchHooks) -> bool:
    seen: list[Program] = []

    def refuse_the_fourth(program: Program) -> None:
        seen.append(program)
        if len(seen) == 4:
            raise _Refused

    real, hooks.before_launch, hooks.treat_local_as_spanning = hooks.before_launch, refuse_the_fourth, True
    try:
        double = jax.jit(lambda x: x + x, donate_argnums=0)
        x = jax.device_put(np.ones(2, np.float32), jax.local_devices()[0])
        for _ in range(4):
            x = double(x)
    except _Refused:
        return not x.is_deleted() and np.asarray(x).tolist() == [8, 8] and len(set(seen)) == 1
    except Exception:
        logger.exception("The launch hooks failed their self-test.")
        return False
    finally:
        hooks.before_launch, hooks.treat_local_as_spanning = real, False
    return False
