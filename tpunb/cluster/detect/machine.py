"""What this machine can tell about its TPUs, without starting them."""

from __future__ import annotations

import glob
import os
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tpunb.model.errors import ConnectError
from tpunb.model.generations import SliceType, parse_type

METADATA_SECONDS = 3.0
_GOOGLE_PCI_VENDOR = "0x1ae0"


def chip_paths(root: str = "") -> list[str]:
    """Returns the device files of this machine's TPU chips. `root` is put in front of every path that is read."""
    if accelerators := glob.glob(f"{root}/dev/accel[0-9]*"):
        return sorted(accelerators)

    def is_googles(group: str) -> bool:
        vendors = glob.glob(f"{root}/sys/kernel/iommu_groups/{os.path.basename(group)}/devices/*/vendor")
        return any(Path(path).read_text().strip() == _GOOGLE_PCI_VENDOR for path in vendors)

    return sorted(filter(is_googles, glob.glob(f"{root}/dev/vfio/[0-9]*")))


def why_not_ask() -> str | None:
    """Returns why the metadata server must not be asked, or None if it may be.

    It is asked only on a machine with TPU chips, or at an address that the user has set.
    """
    if "TPU_SKIP_MDS_QUERY" in os.environ:
        return "TPU_SKIP_MDS_QUERY is set"
    return None if os.getenv("GCE_METADATA_IP") or chip_paths() else "this machine has no TPU chips"


def metadata(attribute: str) -> str | None:
    """Returns an attribute of this VM, or None if there is no such attribute or the server must not be asked."""
    if why_not_ask():
        return None
    host = os.getenv("GCE_METADATA_IP") or "metadata.google.internal"
    request = urllib.request.Request(
        f"http://{host}/computeMetadata/v1/instance/attributes/{attribute}", headers={"Metadata-Flavor": "Google"}
    )
    try:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=METADATA_SECONDS) as reply:
            return str(reply.read().decode().strip())
    except OSError as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 404:
            return None
        raise ConnectError(
            f"The metadata server at {host} didn't give {attribute} ({getattr(error, 'reason', error)}). Try again, or "
            "set TPU_SKIP_MDS_QUERY=1, TPU_ACCELERATOR_TYPE, TPU_WORKER_ID and TPU_WORKER_HOSTNAMES yourself."
        ) from None


def tpu_setting(name: str, key: str | None = None) -> str | None:
    """Returns the environment variable `name`, or else the entry `key` (or `name`) of the metadata's `tpu-env`."""
    return os.environ[name] if name in os.environ else tpu_metadata(key or name)


def tpu_metadata(key: str) -> str | None:
    """Returns an entry of the metadata's `tpu-env`."""
    for line in (metadata("tpu-env") or "").splitlines():
        found, _, value = line.partition(":")
        if found.strip() == key:
            return value.strip().strip("'")
    return None


@dataclass(frozen=True)
class SliceHost:
    """One host's place in a slice. `name` and `type` are those of the slice."""

    name: str
    type: SliceType
    worker_id: int

    def ray_environment(self) -> dict[str, str]:
        """Returns the variables from which Ray makes the node's labels.

        All four are needed, or Ray would ask a metadata server for the missing ones.
        """
        return {
            "TPU_NAME": self.name,
            "TPU_ACCELERATOR_TYPE": self.type.ray_name,
            "TPU_WORKER_ID": str(self.worker_id),
            "TPU_TOPOLOGY": self.type.topology_name,
        }


def own_place(name: str, process_id: int, accelerator: str | None = None, topology: str | None = None) -> SliceHost:
    """Returns this machine's place in its slice.

    `name` and `process_id` are used only if neither the environment nor the metadata gives a name or a worker id.
    """
    type_name = accelerator or os.getenv("TPU_ACCELERATOR_TYPE") or metadata("accelerator-type")
    if not type_name:
        raise ConnectError(
            "This machine has TPU chips, but nothing says which. Set TPU_ACCELERATOR_TYPE, such as v5litepod-8."
        )
    kind = parse_type(type_name, topology or tpu_setting("TPU_TOPOLOGY", "TOPOLOGY") or None)
    if kind.chips_per_host == 8 and len(chip_paths()) == 4:
        kind = SliceType(kind.generation, kind.topology, 4)
    worker = os.getenv("TPU_WORKER_ID") or metadata("agent-worker-number") or str(process_id % kind.hosts)
    if not worker.isdigit() or int(worker) >= kind.hosts:
        raise ConnectError(
            f"This host's worker id is {worker!r}, and a {kind.name} has 0 to {kind.hosts - 1}. Check TPU_WORKER_ID."
        )
    return SliceHost(os.getenv("TPU_NAME") or metadata("instance-id") or name, kind, int(worker))
