"""Chooses among the environments."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection
from typing import Any

from tpunb.cluster.detect.environments import BUILT_IN, ClusterEnv
from tpunb.cluster.doctor.facts import Placement
from tpunb.model.errors import ConnectError, TpunbError
from tpunb.model.hosts import join_address

_TIMEOUT_SECONDS = 30


def _why_absent(env: ClusterEnv) -> str | None:
    try:
        return None if env.is_env_present() else env.why_absent() or "its is_env_present() said no"
    except Exception as error:
        return str(error).partition(". ")[0] if isinstance(error, TpunbError) else f"it raised {error!r}"


def _choose(method: str | None, skip: Collection[str]) -> tuple[ClusterEnv | None, dict[str, str]]:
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
        elif reason := _why_absent(env := kind()):
            if method:
                raise ConnectError(f"This is not a {name} environment: {reason}. Leave --method out to try the others.")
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
    """Explicit values win, then JAX_COORDINATOR_ADDRESS and JAX_COORDINATOR_PORT, then the environment."""
    env, rejected = _choose(method, skip)
    address = coordinator_address or os.getenv("JAX_COORDINATOR_ADDRESS") or None
    port = os.getenv("JAX_COORDINATOR_PORT") or None

    def ask(given: Any, name: str, *args: Any) -> Any:
        if given is not None or env is None:
            return given
        getter: Callable[..., Any] = getattr(env, name)
        try:
            return getter(*args[: len(inspect.signature(getter).parameters)])
        except TpunbError:
            raise
        except Exception as error:
            raise ConnectError(
                f"The {env.name} environment's {name} failed: {error}. Give that value yourself."
            ) from None

    if address is None:
        found = ask(None, "get_coordinator_address", _TIMEOUT_SECONDS, port)
        takes_port = port and env and env.name != "ray"  # also where a subclass ignores it
        address = join_address(found.rsplit(":", 1)[0].strip("[]"), port or "") if takes_port else found
    count, number = ask(process_count, "get_process_count"), ask(process_id, "get_process_id")
    if number is not None and not 0 <= number < (count if count is not None else number + 1):
        raise ConnectError(f"This would be process {number} of {count}. Ids run from 0 to one less than the count.")
    return Placement(
        env.name if env else None, address, count, number, ask(local_process_id, "get_local_process_id"), rejected
    )
