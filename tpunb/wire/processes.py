"""Starts tpunb's own helper processes."""

from __future__ import annotations

import sys
from pathlib import Path

PACKAGE_ROOT = str(Path(__file__).parents[2])


def module_command(module: str, *args: str) -> list[str]:
    """Runs a module of this very tpunb, wherever it was imported from, without the working directory."""
    boot = "import sys; sys.path.insert(0, sys.argv.pop(1)); import tpunb; del sys.path[0]"
    return [sys.executable, "-P", "-c", f"{boot}; from {module} import main; main()", PACKAGE_ROOT, *args]
