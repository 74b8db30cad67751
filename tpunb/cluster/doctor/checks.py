"""What a host can find out about its own fitness. Nothing here ends a process or removes a file."""

from __future__ import annotations

import contextlib
import errno
import glob
import importlib.metadata
import os
import platform
import re
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import psutil

from tpunb.cluster.addresses import REACH_SECONDS
from tpunb.cluster.detect.machine import chip_paths
from tpunb.cluster.doctor.facts import Holder, HostFacts
from tpunb.model.hosts import Address, join_address
from tpunb.version import __version__

LOCK = "/tmp/libtpu_lockfile"
LIBTPU_PORT = 8471


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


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


def libtpu_wanted(framework: str) -> str | None:
    """The version that the installed framework was built for, such as `0.0.42.*`."""
    try:
        requirements = importlib.metadata.requires(framework) or []
    except importlib.metadata.PackageNotFoundError:
        return None
    pins = (re.match(r"libtpu ?==([\d.*]+)", line) for line in requirements)
    return next((pin[1] for pin in pins if pin), None)


def facts(framework: str = "jax") -> HostFacts:
    """The versions, the proxies and the chips that this process sees. `framework` is the name of a package."""
    versions = {"Python": platform.python_version(), "tpunb": os.getenv("TPUNB_NODE_VERSION") or __version__}
    chips = len(chip_paths())
    proxies = (name for name, value in os.environ.items() if value and is_proxy(name))
    return HostFacts(
        socket.gethostname(),
        {**versions, **{name: installed_version(name) for name in ("ray", framework, "libtpu")}},
        libtpu_wanted(framework),
        tuple(sorted(proxies)),
        chips,
        lock_problem=lock_problem() if chips else None,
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
