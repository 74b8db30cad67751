"""Whether this machine has libtpu, the package with the TPU's runtime and its compiler."""

from __future__ import annotations

import importlib.util
import platform
import sys


def libtpu_exists_here() -> bool:
    """Whether libtpu is built for this kind of machine."""
    return sys.platform == "linux" and platform.machine() == "x86_64"


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None
