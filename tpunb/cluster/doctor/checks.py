"""What a host can find out about its own fitness. Nothing here ends a process or removes a file."""

from __future__ import annotations

import contextlib
import errno
import glob
import importlib.metadata
import json
import os
import platform
import re
import socket
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import psutil

from tpunb.cluster.addresses import REACH_SECONDS
from tpunb.cluster.detect.machine import chip_paths
from tpunb.cluster.doctor.diagnostics import is_wanted_libtpu
from tpunb.cluster.doctor.facts import Holder, HostFacts
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address, join_address
from tpunb.version import __version__

LOCK = "/tmp/libtpu_lockfile"
LIBTPU_PORT = 8471
_PACKAGES = {"jax": ["jax"], "torch_xla": ["torch", "torch_xla"]}


def _find_package(name: str, path: list[str] | None) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name, path=sys.path if path is None else path)), None)


def installed_version(name: str, path: list[str] | None = None) -> str | None:
    """`path` is the `sys.path` of another interpreter to look in."""
    package = _find_package(name, path)
    return package.version if package else None


def holders() -> tuple[Holder, ...]:
    """The processes that hold the chips or libtpu's lock.

    Another user's process shows only as a busy chip, with pid 0.
    """
    chips, found = chip_paths(), dict[int, set[str]]()
    for link in glob.glob("/proc/[0-9]*/fd/*") if chips else ():
        with contextlib.suppress(OSError):  # it was closed meanwhile, or is another user's
            if (path := os.readlink(link)) in (*chips, LOCK):
                found.setdefault(int(link.split("/")[2]), set()).add(path)
    named = []
    for pid, paths in found.items():
        with contextlib.suppress(psutil.Error):  # it has ended meanwhile
            words = " ".join(psutil.Process(pid).cmdline()).split()
            named.append(Holder(pid, " ".join(words)[:120], tuple(sorted(paths))))
    busy = () if named else tuple(path for path in chips if "vfio" in path and _is_busy(path))
    return (Holder(0, "", busy),) if busy else tuple(named)


def _is_busy(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def lock_problem() -> str | None:
    """Describes a lock file that another user has left, which libtpu can't open. This user's own does no harm."""
    with contextlib.suppress(OSError):  # there is none
        if (owner := os.stat(LOCK).st_uid) != os.getuid() and not os.access(LOCK, os.R_OK | os.W_OK):
            return f"{LOCK} was left by user {owner}"
    return None


def is_proxy(variable: str) -> bool:
    return variable.lower() in ("http_proxy", "https_proxy", "grpc_proxy")


def libtpu_wanted(framework: str, path: list[str] | None = None) -> str | None:
    """The version that the installed framework was built for, such as `0.0.42.*`."""
    package = _find_package(framework, path)
    requirements = (package.requires if package else None) or []
    pins = (re.match(r"libtpu ?==([\d.*]+)", line) for line in requirements)
    return next((pin[1] for pin in pins if pin), None)


def main_framework(path: list[str] | None = None) -> str:
    """The framework whose libtpu an environment should have. Every environment has JAX, so torch_xla comes first."""
    return "torch_xla" if installed_version("torch_xla", path) else "jax"


def _framework_in_use(path: list[str] | None) -> str:
    """The same, unless libtpu is JAX's. A runtime such as Colab's has a torch_xla that its user may never import."""
    libtpu, wanted = installed_version("libtpu", path), libtpu_wanted("jax", path)
    return "jax" if libtpu and wanted and is_wanted_libtpu(libtpu, wanted) else main_framework(path)


def _ask_interpreter(python: str) -> tuple[str, list[str]]:
    """Returns its version and its `sys.path`."""
    code = "import json, platform, sys; print(json.dumps([platform.python_version(), sys.path[1:]]))"
    try:
        done = subprocess.run([os.path.expanduser(python), "-c", code], capture_output=True, check=True, timeout=20)
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = getattr(error, "strerror", None) or "it doesn't answer as Python does"
        raise ConnectError(f"Can't run {python} on {socket.gethostname()}: {cause}. Check --python.") from None


def facts(framework: str | None = None, python: str | None = None) -> HostFacts:
    """The versions, the proxies and the chips that this process sees.

    The versions are those of the packages that `framework` needs, or of all frameworks if it is None. With `python`,
    they are those of that interpreter.
    """
    version, path = _ask_interpreter(python) if python else (platform.python_version(), None)
    versions = {"Python": version, "tpunb": os.getenv("TPUNB_NODE_VERSION") or __version__}
    packages = _PACKAGES[framework] if framework else [name for names in _PACKAGES.values() for name in names]
    framework, chips = framework or _framework_in_use(path), len(chip_paths())
    proxies = (name for name, value in os.environ.items() if value and is_proxy(name))
    return HostFacts(
        socket.gethostname(),
        {**versions, **{name: installed_version(name, path) for name in ("ray", *packages, "libtpu")}},
        libtpu_wanted(framework, path),
        tuple(sorted(proxies)),
        chips,
        lock_problem=lock_problem() if chips else None,
        framework=framework,
    )


class Ports:
    """Listens for a moment where a runtime will, so that its peers can see that they get through."""

    def __init__(self, ip: str) -> None:
        self._ip, self._listeners = ip, list[socket.socket]()

    def listen(self) -> list[Address]:
        self.close()
        family = socket.AF_INET6 if ":" in self._ip else socket.AF_INET
        for port in (0, LIBTPU_PORT) if chip_paths() else (0,):
            with contextlib.suppress(OSError):  # a runtime has the port, so it is open
                self._listeners.append(socket.create_server((self._ip, port), family=family, backlog=4096))
        return [(self._ip, listener.getsockname()[1]) for listener in self._listeners]

    def close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()


def unreachable(targets: Iterable[Address]) -> tuple[str, ...]:
    def problem(target: Address) -> str | None:
        try:
            socket.create_connection(target, REACH_SECONDS).close()
        except OSError as error:
            return f"{join_address(*target)} ({error.strerror or 'no answer'})"
        return None

    with ThreadPoolExecutor(4) as pool:
        return tuple(filter(None, pool.map(problem, targets)))
