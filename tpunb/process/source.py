"""This tpunb's own source, which is shipped to the cluster so that every process runs the same code."""

from __future__ import annotations

import functools
import hashlib
import io
import zipfile
from pathlib import Path

from tpunb.version import __version__

PACKAGE_ROOT = str(Path(__file__).parents[2])  # the directory that holds the `tpunb` folder


@functools.cache
def archive() -> tuple[str, bytes]:
    """A digest of this package's source, and the source as a zip."""
    digest, data = hashlib.sha256(), io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
        for path in sorted(Path(PACKAGE_ROOT, "tpunb").rglob("*.py")):
            name, source = str(path.relative_to(PACKAGE_ROOT)), path.read_bytes()
            digest.update(name.encode() + source)
            bundle.writestr(name, source)
    return digest.hexdigest()[:16], data.getvalue()


def build() -> str:
    """Names this very code. Processes can rely on each other's messages only if they have the same build."""
    digest, _ = archive()
    return f"tpunb {__version__} ({digest[:8]})"
