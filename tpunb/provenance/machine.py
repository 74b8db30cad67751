"""The packages and the start-up flags of this process."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Mapping
from typing import Any

from tpunb.process.redaction import hide
from tpunb.provenance.flags import shortened
from tpunb.version import __version__

_ALLOWED = re.compile(
    r"(XLA|LIBTPU|JAX|FLAX|PJRT|TPU)_\w+|(OMP|MKL|OPENBLAS)_NUM_THREADS|PYTHON(HASHSEED|OPTIMIZE)|KERAS_BACKEND"
)
# Those that may be secret, and those that only say where a host is or which slice it is in.
_REFUSED = re.compile(
    r"KEY|TOKEN|SECRET|PASS|PWD|CRED|AUTH|COOKIE"
    r"|_(ADDR|ADDRESS(ES)?|HOSTNAMES|PORTS?|ID|NAME|DIR|PATH|URL|RANK|ACCELERATOR|TOPOLOGY|BOUNDS)(_|$)"
)
_LONGEST_VALUE = 8000


def describe() -> dict[str, Any]:
    return {"packages": _packages(), "environment": startup_flags(os.environ)}


def startup_flags(environment: Mapping[str, str]) -> dict[str, str]:
    names = sorted(name for name in environment if _ALLOWED.fullmatch(name) and not _REFUSED.search(name.upper()))
    return {name: shortened(hide(environment[name]), _LONGEST_VALUE) for name in names if environment[name]}


def _packages() -> dict[str, str]:
    """It reads only the names of directories, as `importlib.metadata` would parse a file for each package."""
    found = {}
    for folder in reversed(sys.path):
        try:
            names = sorted(os.listdir(folder))
        except OSError:
            continue
        for name in names:
            if match := re.fullmatch(r"(\w[\w.]*)-(\d[^-]*).*\.(?:dist|egg)-info", name):
                found[re.sub(r"[_.]+", "-", match[1]).lower()] = match[2]
    return dict(sorted((found | {"python": platform.python_version(), "tpunb": __version__}).items()))
