"""`tpunb doctor --report`: a zip of what a bug report needs."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import sys
import tempfile
import zipfile
from pathlib import Path

from tpunb.cluster.doctor.redaction import known_secrets, redact
from tpunb.cluster.launch.up import last_log
from tpunb.cluster.local.local_cluster import LocalCluster
from tpunb.files.places import refuse_url
from tpunb.model.errors import TpunbError
from tpunb.process import log
from tpunb.process.source import build

_SETTINGS = ("JAX_", "LIBTPU_", "MEGASCALE_", "PJRT_", "RAY_", "TPU_", "TPUNB_", "XLA_")


class Report:
    """The texts that the checks have produced, by the name of their file."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def add(self, name: str, text: str) -> None:
        self._texts[name] = self._texts.get(name, "") + text + "\n"

    def write(self, path: Path) -> list[str]:
        """Adds what this machine knows of itself, writes the zip, and returns the names of its files."""
        self.add("versions.txt", _versions())
        self.add("environment.txt", _settings())
        self.add("logs/doctor.log", log.recent())
        if node_log := last_log(LocalCluster.brought_up()):
            self.add("logs/node.log", node_log)
        secrets = known_secrets()
        try:
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, text in sorted(self._texts.items()):
                    archive.writestr(name, redact(text, secrets).encode(errors="replace"))
        except OSError as error:
            raise _unwritable(path, error.strerror) from None
        return sorted(self._texts)


def check_destination(name: str) -> Path:
    """Returns the path for the zip, or raises before the checks have taken their minute."""
    refuse_url(name, "--report")
    path = Path(os.path.expanduser(name))
    if path.is_dir() or (path.exists() and not zipfile.is_zipfile(path)):
        raise _unwritable(path, "it exists, and is not a zip")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    return path


def _unwritable(path: Path, cause: str | None) -> TpunbError:
    return TpunbError(f"Can't write the report to {path}: {cause}. Give another file, such as report.zip.")


def _versions() -> str:
    packages = sorted({f"{found.name}=={found.version}" for found in importlib.metadata.distributions()}, key=str.lower)
    return "\n".join([build(), f"Python {sys.version}", platform.platform(), "", *packages])


def _settings() -> str:
    return "\n".join(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS))
