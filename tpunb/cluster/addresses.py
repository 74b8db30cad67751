"""Addresses of Ray clusters and of hosts."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket

import psutil

from tpunb.model.errors import ConnectError
from tpunb.model.hosts import Address

REACH_SECONDS = 5.0


def parse_address(address: str) -> Address:
    """Returns the host and port of a Ray address. The default port is 10001 for `ray://`, and otherwise 6379."""
    match = re.fullmatch(r"(ray://)?(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", address.strip())
    if not match or int(match[4] or 0) > 65535:
        raise ConnectError(
            f"Can't read {address!r} as a Ray address. Write HOST:6379 on a node of the cluster, "
            "or ray://HOST:10001 from elsewhere."
        )
    client_scheme, ipv6_host, other_host, port = match.groups()
    default_port = 10001 if client_scheme else 6379
    return ipv6_host or other_host, int(port or default_port)


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):  # the host is a name, not an IP address
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_reachable(address: str) -> None:
    """Raises a ConnectError if nothing listens at `address`. Ray itself would keep trying for many minutes."""
    try:
        socket.create_connection(parse_address(address), REACH_SECONDS).close()
    except OSError as error:
        cause = f"no answer in {REACH_SECONDS:g} s" if isinstance(error, TimeoutError) else error.strerror
        raise ConnectError(
            f"Nothing answers at {address} ({cause}). Check the address, that Ray is running there "
            "(`ray status`), and that no firewall is in the way."
        ) from None


def route_to(host: str) -> tuple[str, str]:
    """Returns the IP address of `host`, and the address from which this machine would reach it. Nothing is sent."""
    candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(candidates, key=lambda candidate: candidate[0])  # IPv4 is preferred
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(address[0]), probe.getsockname()[0]


def own_ip() -> str:
    """Returns the first of this machine's IPv4 addresses that other machines might reach, or else 127.0.0.1."""
    with contextlib.suppress(OSError):  # the machine's own name may not resolve
        named = socket.gethostbyname(socket.gethostname())
        if not is_loopback(named):
            return named
    for interface in psutil.net_if_addrs().values():
        for entry in interface:
            if entry.family == socket.AF_INET and not is_loopback(entry.address):
                return entry.address
    return "127.0.0.1"
