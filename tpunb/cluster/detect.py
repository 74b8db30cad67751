"""What this machine can tell about TPUs and Ray, without starting either."""

from __future__ import annotations

import contextlib
import glob
import ipaddress
import os
import re
import socket
import urllib.request
from pathlib import Path
from typing import Any

from tpunb.records.errors import ConnectError
from tpunb.records.generations import SliceType, parse_type
from tpunb.records.requests import Address

REACH_SECONDS = 5.0
_GOOGLE_PCI_VENDOR = "0x1ae0"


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
    """The address of the cluster that `ray start` last started here, if it is still up."""
    root = os.getenv("RAY_TMPDIR") or os.getenv("TMPDIR") or "/tmp"
    with contextlib.suppress(OSError, ConnectError):
        address = Path(root, "ray", "ray_current_cluster").read_text().strip()
        check_reachable(address)
        return address
    return None


def count_chips(root: str = "/") -> int:
    if accelerators := glob.glob(f"{root}/dev/accel[0-9]*"):
        return len(accelerators)
    groups = [os.path.basename(path) for path in glob.glob(f"{root}/dev/vfio/[0-9]*")]
    vendors = (glob.glob(f"{root}/sys/kernel/iommu_groups/{group}/devices/*/vendor") for group in groups)
    return sum(any(Path(path).read_text().strip() == _GOOGLE_PCI_VENDOR for path in paths) for paths in vendors)


def own_slice() -> SliceType:
    """The slice that this machine's chips are. Only call it where there are some."""
    kind = parse_type(os.getenv("TPU_ACCELERATOR_TYPE") or _ask_metadata("accelerator-type"))
    if kind.chips_per_host == 8 and count_chips() == 4:
        kind = SliceType(kind.generation, kind.topology, 4)
    if kind.hosts > 1:
        raise ConnectError(
            f"This machine is one of the {kind.hosts} hosts of a {kind.name}, and no Ray cluster is running on "
            "it. With the same token in ~/.ray/auth_token on every host, run `ray start --head` here and "
            "`ray start --address=THIS_HOST:6379` on the others. Then connect again."
        )
    return kind


def own_nodes(kind: SliceType, chips: int) -> list[dict[str, Any]]:
    env = {
        "TPU_NAME": "local",
        "TPU_ACCELERATOR_TYPE": kind.ray_name,
        "TPU_WORKER_ID": "0",
        "TPU_TOPOLOGY": kind.topology_name,
    }
    # Those are for Ray's labels. libtpu gets the machine's own values back.
    worker_env = {name: os.getenv(name) for name in env}
    return [
        {
            "cpus": os.cpu_count(),
            "resources": {"TPU": chips},
            "labels": {},
            "env": env,
            "worker_env": worker_env,
        }
    ]


def _ask_metadata(attribute: str) -> str:
    host = os.getenv("GCE_METADATA_IP", "metadata.google.internal")
    url = f"http://{host}/computeMetadata/v1/instance/attributes/{attribute}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers={"Metadata-Flavor": "Google"}), timeout=3) as reply:
            return reply.read().decode().strip()
    except OSError as error:
        raise ConnectError(
            f"This machine has TPU chips, but its metadata server didn't say which ({error}). "
            "Set TPU_ACCELERATOR_TYPE, for example to v5litepod-8."
        ) from None
