"""Addresses of Ray clusters and of hosts."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import socket
from pathlib import Path

import psutil

from tpunb.cluster.launch.local import LocalCluster
from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address

REACH_SECONDS = 5.0


def parse_address(address: str) -> Address:
    match = re.fullmatch(r"(ray://)?(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", address.strip())
    if not match or int(match[4] or 0) > 65535:
        raise ConnectError(
            f"Can't read {address!r} as a Ray address. Write HOST:6379 on a node of the cluster, "
            "or ray://HOST:10001 from elsewhere."
        )
    return match[2] or match[3], int(match[4] or (10001 if match[1] else 6379))


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_reachable(address: str) -> None:
    """Ray itself would retry a dead address for many minutes."""
    try:
        socket.create_connection(parse_address(address), REACH_SECONDS).close()
    except OSError as error:
        cause = f"no answer in {REACH_SECONDS:g} s" if isinstance(error, TimeoutError) else error.strerror
        raise ConnectError(
            f"Nothing answers at {address} ({cause}). Check the address, that Ray is running there "
            "(`ray status`), and that no firewall is in the way."
        ) from None


def running_ray() -> str | None:
    """The address of the cluster that `tpunb up` or `ray start` joined this machine to, if it is still up."""
    if address := LocalCluster.brought_up().address:
        return address
    root = os.getenv("RAY_TMPDIR") or os.getenv("TMPDIR") or "/tmp"
    with contextlib.suppress(OSError, ConnectError):
        address = Path(root, "ray", "ray_current_cluster").read_text().strip()
        check_reachable(address)
        return address
    return None


def route_to(host: str) -> tuple[str, str]:
    """The IP address of `host`, and this machine's own on the way there. Nothing is sent to it."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda found: found[0])
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(address[0]), probe.getsockname()[0]


def own_ip() -> str:
    """The first that other machines might reach."""
    with contextlib.suppress(OSError):
        if not is_loopback(named := socket.gethostbyname(socket.gethostname())):
            return named
    found = (a.address for addresses in psutil.net_if_addrs().values() for a in addresses if a.family == socket.AF_INET)
    return next((ip for ip in found if not is_loopback(ip)), "127.0.0.1")
