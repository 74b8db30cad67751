"""`tpunb install-libtpu`.

libtpu is installed in a step of its own, because some package indexes don't serve it. Without chips only planning
needs it, so its absence must not stop the rest of an install.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from argparse import Namespace

from tpunb.cluster.detect import machine
from tpunb.cluster.doctor import checks
from tpunb.cluster.doctor.diagnostics import is_wanted_libtpu
from tpunb.model.errors import TpunbError
from tpunb.planning.libtpu import libtpu_exists_here

_TIMEOUT_SECONDS = "15"  # for an index that doesn't answer; the installers would wait for minutes


def _install(requirement: str) -> str | None:
    """Installs the requirement with uv or pip, showing the download's progress.

    Returns None on success. On failure it returns a short cause, in place of the installer's pages of errors.
    """
    not_served = f"the package index did not supply {requirement}"
    if uv := os.getenv("UV", shutil.which("uv")):  # an empty UV chooses pip
        command = [uv, "pip", "install", "--python", sys.executable, "--no-deps", requirement]
        env = os.environ | {"UV_HTTP_TIMEOUT": _TIMEOUT_SECONDS, "UV_HTTP_RETRIES": "1"}
        # uv writes progress and errors to one stream, so it is first asked in silence whether it finds the package.
        if subprocess.run([*command, "--dry-run"], env=env, capture_output=True).returncode:
            return not_served
        return "uv failed, as it says above" if subprocess.run(command).returncode else None
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-input", "--disable-pip-version-check"]
    command += ["--retries", "1", "--timeout", _TIMEOUT_SECONDS, requirement]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if done.returncode == 0:
        return None
    errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")] or [done.stderr.strip()]
    return not_served if "No matching distribution" in done.stderr else f"pip failed ({errors[-1][-300:]})"


def _obtain() -> str | None:
    """Installs the libtpu that the framework was built for. Returns None on success, or else the cause of failure."""
    framework = checks.main_framework()
    if not libtpu_exists_here():
        return "it exists only for Linux on x86-64"
    wanted = checks.libtpu_wanted(framework)
    if wanted is None:
        return f"{framework} is not installed, or names no version of it"
    if is_wanted_libtpu(checks.installed_version("libtpu") or "", wanted):
        return None
    return _install(f"libtpu=={wanted}")


def install_libtpu(args: Namespace) -> None:
    cause = _obtain()
    if cause is None:
        print(f"libtpu {checks.installed_version('libtpu')} is installed.")
    elif machine.chip_paths():
        raise TpunbError(f"This machine's TPU chips need libtpu, and {cause}. Make it available, and try again.")
    else:
        message = f"No libtpu: {cause}. %tpu_plan won't work here; everything else will."
        if not args.optional:
            raise TpunbError(message)
        print(message)
