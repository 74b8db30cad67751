"""`--pip`: an environment on top of the host's own, which stays as it was."""

from __future__ import annotations

import fcntl
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import IO

from tpunb.model.errors import ConnectError
from tpunb.process.log import logger

KEPT_UNUSED = 3  # environments that a later connection could use again
_CREATE = """\
import importlib.util, site, sys, sysconfig, venv
venv.create(sys.argv[1], clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
ours = sysconfig.get_path("purelib", "venv", {"base": sys.argv[1]})
theirs = [path for path in sys.path if path.endswith("-packages")]
open(ours + "/host.pth", "w").write("".join(f"import site; site.addsitedir({path!r})\\n" for path in theirs))
"""


class PipEnvironments:
    """Makes one agent's environment under `root`, and removes those there that are no longer needed.

    An environment in which every package has a fixed version is shared with later connections. Any other belongs to one
    connection. An agent holds a shared lock on the one that it uses, so the lock goes however the agent ends.
    """

    def __init__(self, root: str, connection: str) -> None:
        self._root, self._connection = Path(root), connection
        self._in_use: IO[str] | None = None

    def install(self, python: str | None, packages: tuple[str, ...], env: dict[str, str]) -> str:
        """Returns the environment's interpreter."""
        base, is_pinned = python or sys.executable, all("==" in package for package in packages)
        key = repr((base, packages, is_pinned or self._connection))
        name = f"pip-{'pinned' if is_pinned else 'once'}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
        directory = self._root / name
        with (self._root / "pip.lock").open("w") as one_at_a_time:
            fcntl.flock(one_at_a_time, fcntl.LOCK_EX)
            self._use(directory)
            self._remove_unused()
            if not (directory / "installed").exists():
                _create(directory, base, packages, env)
            (directory / "installed").touch()  # its time says when the environment was last wanted
        return str(directory / "bin" / "python")

    def _use(self, directory: Path) -> None:
        if self._in_use:
            self._in_use.close()
        self._in_use = directory.with_suffix(".lock").open("w")
        fcntl.flock(self._in_use, fcntl.LOCK_SH)

    def _remove_unused(self) -> None:
        unused = [lock.with_suffix("") for lock in self._root.glob("pip-*.lock") if not _is_held(lock)]
        reusable = [path for path in unused if path.name.startswith("pip-pinned") and (path / "installed").exists()]
        reusable.sort(key=lambda path: (path / "installed").stat().st_mtime)
        for directory in set(unused) - set(reusable[-KEPT_UNUSED:]):
            logger.info("Removing the unused environment %s.", directory)
            shutil.rmtree(directory, ignore_errors=True)
            directory.with_suffix(".lock").unlink()


def _is_held(lock: Path) -> bool:
    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _create(directory: Path, base: str, packages: tuple[str, ...], env: dict[str, str]) -> None:
    pip = [str(directory / "bin" / "python"), "-m", "pip", "install"]
    options = ["--quiet", "--disable-pip-version-check", "--no-input"]
    for command in ([base, "-c", _CREATE, str(directory)], [*pip, *options, *packages]):
        try:
            cwd = env.get("TPUNB_WORKING_DIRECTORY")
            subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, check=True)
        except subprocess.CalledProcessError as error:
            raise ConnectError(f"pip said:\n{error.stderr.strip()[-1500:]}\nCorrect --pip.") from None
        except OSError as error:
            raise ConnectError(f"Can't run {base}: {error}. Check --python.") from None
