"""Looks up the names that hooks need, without a worker. That imports libraries, so it has its own process."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable

from tpunb.model.status import HookFailure
from tpunb.process import hooks
from tpunb.process.entry_points import HOOK_PROBE
from tpunb.process.patches import Hook, failed_hooks

OF_KERNEL = ("IPython", "ipykernel", "ipywidgets")
_SECONDS = 60


def of_host(framework: str) -> tuple[str, ...]:
    """The libraries of every host. Others, such as W&B, are slow to import, and workers probe them on use."""
    return "Python", "cloudpickle", "Ray", "IPython", "JAX" if framework == "jax" else framework


def probe(libraries: Iterable[str], python: str | None = None) -> tuple[HookFailure, ...]:
    command = [os.path.expanduser(python or sys.executable), *HOOK_PROBE.command(*libraries)[1:]]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS)
        return tuple(HookFailure(*fields) for fields in json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2]
        return (HookFailure("any library", said or type(error).__name__, "No hook could be checked."),)


def applies(hook: Hook) -> bool:
    """Whether its library is installed, with the other packages that its module imports."""
    package = hook.module.partition(".")[0]
    try:
        importlib.import_module(hook.module)
    except Exception as error:
        missing = getattr(error.__cause__ or error, "name", None) if isinstance(error, ImportError) else None
        return missing is None or missing.startswith(f"{package}.")
    return True


def main() -> None:
    for hook in hooks.ALL:
        if hook.library in sys.argv[1:] and applies(hook):
            hook.install()
    print(json.dumps([dataclasses.astuple(failure) for failure in failed_hooks()]))
