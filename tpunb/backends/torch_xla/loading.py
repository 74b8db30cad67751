"""Imports torch_xla, after what must be checked and set first."""

from __future__ import annotations

import ctypes
import importlib
import importlib.metadata
import os
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from tpunb.model.errors import ConnectError

if TYPE_CHECKING:
    from tpunb.backends.base import Backend


def load_libpython() -> None:
    """Loads the shared libpython that torch_xla needs. A Python from uv or conda has it where no loader looks."""
    library = Path(sys.base_prefix, "lib", f"libpython{sysconfig.get_python_version()}.so.1.0")
    if library.exists():
        ctypes.CDLL(str(library))


def create() -> Backend:
    torch, torch_xla = (importlib.metadata.version(name) for name in ("torch", "torch_xla"))
    if torch.split(".")[:2] != torch_xla.split(".")[:2]:
        raise ConnectError(
            f"{sys.executable} has torch {torch} and torch_xla {torch_xla}, which must be of one release. Install "
            'the `torch` extra in an environment of its own (pip install ".[torch]"), and name it with --python.'
        )
    os.environ.setdefault("PJRT_DEVICE", "TPU")  # so that a TPU's failure is an error, not a silent run on CPU
    os.environ.setdefault("XLA_DUMP_POST_OPTIMIZATIONS", "1")  # `comms` needs the partitioned program
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Transformers' kernels are on by default, and fail on XLA devices
    load_libpython()
    try:
        return importlib.import_module("tpunb.backends.torch_xla.backend").TorchXlaBackend()
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        raise ConnectError(
            f"torch_xla {torch_xla} can't be loaded beside torch {torch} in {sys.executable}: {error}. It needs a "
            "matching build of torch, and a Python that has a shared libpython."
        ) from None
