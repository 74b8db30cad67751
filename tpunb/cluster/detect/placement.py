"""Chooses the cluster environment that this process is in, and asks it for the process's place."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from tpunb.cluster.detect.environments import BUILT_IN, ClusterEnv
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import join_address

_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Placement:
    """A process's place in its cluster.

    A field is None if its value is unknown. `method` names the environment that was detected, and `rejected` gives
    the reason why each other environment was not chosen.
    """

    method: str | None
    coordinator_address: str | None = None
    process_count: int | None = None
    process_id: int | None = None
    local_process_id: int | None = None
    rejected: dict[str, str] = field(default_factory=dict)


def _why_absent(env: ClusterEnv) -> str | None:
    """Returns why `env` is not present, or None if it is. An error during the check counts as a reason."""
    try:
        if env.is_env_present():
            return None
        return env.why_absent() or "its is_env_present() said no"
    except Exception as error:
        return str(error).partition(". ")[0] if isinstance(error, TpunbError) else f"it raised {error!r}"


def _choose(method: str | None, skip: Collection[str]) -> tuple[ClusterEnv | None, dict[str, str]]:
    """Returns the first environment that is present, and the reason why each of the others was rejected."""
    known = dict(reversed(ClusterEnv._added.items()))
    known |= {kind.name: kind for kind in BUILT_IN if kind.name not in known}
    known = {name: kind for name, kind in known.items() if name not in skip}
    if method is not None and method not in known:
        raise ConnectError(f"There is no detection method {method!r}. Use one of {', '.join(known)}.")
    chosen, rejected = None, {}
    for name, kind in known.items():
        if method not in (None, name):
            rejected[name] = f"--method is {method}"
        elif kind.opt_in_only_method and method is None:
            rejected[name] = f"it is opt-in: use --method {name}"
        else:
            env = kind()
            if reason := _why_absent(env):
                if method:
                    raise ConnectError(
                        f"This is not a {name} environment: {reason}. Leave --method out to try the others."
                    )
                rejected[name] = reason
            elif chosen:
                rejected[name] = f"it is present, but {chosen.name} comes first"
            else:
                chosen = env
    return chosen, rejected


def place(
    method: str | None = None,
    coordinator_address: str | None = None,
    process_count: int | None = None,
    process_id: int | None = None,
    local_process_id: int | None = None,
    skip: Collection[str] = (),
) -> Placement:
    """Works out this process's place in its cluster.

    Explicit arguments come first, then JAX_COORDINATOR_ADDRESS and JAX_COORDINATOR_PORT, then the detected environment.
    """
    env, rejected = _choose(method, skip)
    address = coordinator_address or os.getenv("JAX_COORDINATOR_ADDRESS") or None
    port = os.getenv("JAX_COORDINATOR_PORT") or None

    def ask(given: Any, name: str, *args: Any) -> Any:
        """Returns `given` if it is set, and otherwise the result of the environment's method `name`."""
        if given is not None or env is None:
            return given
        getter: Callable[..., Any] = getattr(env, name)
        try:
            accepted = len(inspect.signature(getter).parameters)  # a subclass may leave out the last parameters
            return getter(*args[:accepted])
        except TpunbError:
            raise
        except Exception as error:
            raise ConnectError(
                f"The {env.name} environment's {name} failed: {error}. Give that value yourself."
            ) from None

    if address is None:
        address = ask(None, "get_coordinator_address", _TIMEOUT_SECONDS, port)
        if port and env and env.name != "ray":  # the port is set again here, as a subclass may ignore it
            host = address.rsplit(":", 1)[0].strip("[]")
            address = join_address(host, port)
    count, number = ask(process_count, "get_process_count"), ask(process_id, "get_process_id")
    if number is not None and (number < 0 or (count is not None and number >= count)):
        raise ConnectError(f"This would be process {number} of {count}. Ids run from 0 to one less than the count.")
    return Placement(
        env.name if env else None, address, count, number, ask(local_process_id, "get_local_process_id"), rejected
    )
