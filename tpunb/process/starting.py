"""Gets this very tpunb running in other processes, here or on other machines."""

from __future__ import annotations

import functools
import hashlib
import io
import json
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

PACKAGE_ROOT = str(Path(__file__).parents[2])
# Tracing may iterate over a set of strings, which must then have one order on all hosts.
SAME_HASHES = {"PYTHONHASHSEED": "0"}


def worker_environment(node: Mapping[str, str]) -> dict[str, str]:
    """A node's environment, with the changes that it asks for in its workers. Only they set a simulated host apart."""
    merged = {**node, **json.loads(node.get("TPUNB_WORKER_ENV", "{}")), "TPUNB_WORKER_ENV": None}
    return {name: value for name, value in merged.items() if value is not None}


def module_command(module: str, *args: str) -> list[str]:
    """Runs a module of this very tpunb, wherever it was imported from, without the working directory."""
    boot = "import sys; sys.path.insert(0, sys.argv.pop(1)); import tpunb; del sys.path[0]"
    return [sys.executable, "-P", "-c", f"{boot}; from {module} import main; main()", PACKAGE_ROOT, *args]


@functools.cache
def archive() -> tuple[str, bytes]:
    """This package's source as a zip, and a digest of it."""
    digest, data = hashlib.sha256(), io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
        for path in sorted(Path(PACKAGE_ROOT, "tpunb").rglob("*.py")):
            name, source = str(path.relative_to(PACKAGE_ROOT)), path.read_bytes()
            digest.update(name.encode() + source)
            bundle.writestr(name, source)
    return digest.hexdigest()[:16], data.getvalue()
