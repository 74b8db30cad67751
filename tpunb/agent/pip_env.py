"""`--pip`: an environment on top of the host's own, which stays as it was."""

from __future__ import annotations

import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

from tpunb.model.errors import ConnectError
from tpunb.process.starting import PACKAGE_ROOT

_CREATE = """\
import importlib.util, site, sys, sysconfig, venv
venv.create(sys.argv[1], clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
ours = sysconfig.get_path("purelib", "venv", {"base": sys.argv[1]})
theirs = [path for path in sys.path if path.endswith("-packages")]
open(ours + "/host.pth", "w").write("".join(f"import site; site.addsitedir({path!r})\\n" for path in theirs))
"""


def install(python: str | None, packages: tuple[str, ...], env: dict[str, str], connection: str) -> str:
    """Returns its interpreter. Later connections reuse it only if every package has a fixed version."""
    base = python or sys.executable
    key = base, packages, all("==" in package for package in packages) or connection
    directory = Path(PACKAGE_ROOT, f"pip-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}")
    inner, done = str(directory / "bin" / "python"), directory / "installed"
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pip = [inner, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-input", *packages]
        for command in () if done.exists() else ([base, "-c", _CREATE, str(directory)], pip):
            try:
                subprocess.run(
                    command, env=env, cwd=env.get("TPUNB_WORKING_DIRECTORY"), capture_output=True, text=True, check=True
                )
            except subprocess.CalledProcessError as error:
                raise ConnectError(f"pip said:\n{error.stderr.strip()[-1500:]}\nCorrect --pip.") from None
            except OSError as error:
                raise ConnectError(f"Can't run {base}: {error}. Check --python.") from None
        done.touch()
    return inner
