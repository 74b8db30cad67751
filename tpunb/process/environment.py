"""The environment variables of the processes that run user code."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

import psutil

# Tracing may iterate over a set of strings, which must then have one order on all hosts.
SAME_HASHES = {"PYTHONHASHSEED": "0"}


def worker_environment(node: Mapping[str, str]) -> dict[str, str]:
    """A node's environment, with the changes that it asks for in its workers. Only they set a simulated host apart."""
    merged = {**node, **json.loads(node.get("TPUNB_WORKER_ENV", "{}")), "TPUNB_WORKER_ENV": None}
    return {name: value for name, value in merged.items() if value is not None}


def node_environment() -> dict[str, str]:
    """The environment that this Ray node was started in, before Ray edited it for an actor."""
    try:
        environment = psutil.Process(int(os.environ["RAY_RAYLET_PID"])).environ()
    except (KeyError, psutil.Error):
        environment = dict(os.environ)
    if environment.pop("RAY_LD_PRELOAD_ON_WORKERS", None) == "0":
        environment.pop("LD_PRELOAD", None)  # Ray's allocator, which it meant for the raylet alone
    return worker_environment(environment)
